# The stage in which a table's networks distil their blend with two shallow models.
min_labels: 20  # the minimum label count at which `finetune.blend=auto` is on
values_per_sample: 2700  # the epoch count times the number of inputs, which bounds the training time
min_epochs: 2  # the lower bound of the epochs
max_epochs: 5  # the upper bound of the epochs
batch_size: 128  # the number of samples per batch
lr: 0.004  # the learning rate
weight_decay: 0.05  # the weight decay
dropout: 0.0  # the dropout probability of the hidden units
