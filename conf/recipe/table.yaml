# Defaults for a table with labels.
hidden: [256, 128]  # for `model.hidden=auto`
min_batch_size: 128  # the lower bound of the pretraining batch size, up to half the rows
layerwise_steps: 100  # the number of steps of each layer-wise stage
columns_steps: 800  # the number of steps of the `columns` stage
max_columns_epochs: 100  # the upper bound of the `columns` stage's epochs
min_finetune_steps: 150  # the lower bound of the fine-tuning steps
min_finetune_batch_size: 64  # the lower bound of the fine-tuning batch size
lr: 0.002  # for `finetune.lr=auto`
weight_decay: 0.05  # for `finetune.weight_decay=auto`
dropout: 0.1  # for `finetune.dropout=auto`
swap: 0.05  # for `finetune.swap=auto`
column_cost: 0.03  # for `finetune.column_cost=auto` at 200 labels; scaled in proportion to 1/√labels
consistency: 1.0  # for `finetune.consistency=auto` with few labels, except in the control
