# Defaults for a backbone's features, and for distillation from a teacher.
hidden: [256]  # for `model.hidden=auto`
student_channels: [16, 32, 64, 128]  # the channels of each convolution for `model.hidden=auto` with a teacher
layerwise_steps: 100  # the number of steps of each layer-wise stage
steps: 300  # the number of fine-tuning steps, with a minimum of one pass per epoch
epochs: 5  # for `finetune.epochs=auto`
batch_size: 32  # for `finetune.batch_size=auto`, below 2,000 labels
large_batch_size: 128  # for `finetune.batch_size=auto`, from 2,000 labels
lr: 0.003  # for `finetune.lr=auto`
weight_decay: 0.05  # for `finetune.weight_decay=auto`
input_dropout: 0.3  # for `finetune.input_dropout=auto`
dropout: 0.2  # for `finetune.dropout=auto`
pseudo_labels: 3.0  # for `finetune.pseudo_labels=auto`, except in the control
