# Defaults for images or signals with few labels, with a convolutional network or your own module.
steps: 4000  # the number of fine-tuning steps
batch_size: 32  # for `finetune.batch_size=auto`
weight_decay: 0.1  # for `finetune.weight_decay=auto`
dropout: 0.0  # for `finetune.dropout=auto`
consistency: 1.0  # for `finetune.consistency=auto`, except in the control
entropy: 0.1  # for `finetune.entropy=auto`, except in the control
