# Defaults for arrays or images with few labels, with dense layers.
steps: 5000  # the number of fine-tuning steps
min_batch_size: 32  # the lower bound of the fine-tuning batch size, which is half the automatic one
weight_decay: 0.1  # for `finetune.weight_decay=auto`
input_dropout: 0.3  # for `finetune.input_dropout=auto`
dropout: 0.0  # for `finetune.dropout=auto`
virtual: 0.15  # for `finetune.virtual=auto`, except in the control
entropy: 0.3  # for `finetune.entropy=auto`, except in the control
