# All layers train on the supervised loss, plus any terms on unlabelled samples.
epochs: auto  # the number of epochs; with 0, the run only pretrains
rounds: auto  # the number of passes over the labelled samples per epoch; usually 1
batch_size: auto  # the number of labelled samples per batch
optimizer: adamw  # `adamw` or `sgd`
lr: auto  # the learning rate; usually 0.005
lr_schedule: one_cycle  # `one_cycle`, `cosine` or `constant`
momentum: 0.9  # the momentum of SGD, or the first beta of AdamW
weight_decay: auto  # the weight decay, which excludes biases; usually 0.01
input_dropout: auto  # the dropout probability of the inputs; usually 0
dropout: auto  # the dropout probability of the hidden units; usually 0.2
dropconnect: 0.0  # the fraction of a dense layer's weights that is dropped for each sample
adversarial: 0.0  # the step size of adversarial training along the gradient's sign; doubles the training time
swap: auto  # the fraction of a table's columns that swap noise replaces; usually 0
column_cost: auto  # the weight of the L1 penalty on each table column's gate; usually 0
virtual: auto  # the radius of virtual adversarial training; usually 0
entropy: auto  # the weight of entropy minimisation; usually 0
consistency: auto  # the weight of SoftMatch between a sample and its augmented view; usually 0
pseudo_labels: auto  # the weight of pseudo-labels from a checkpoint's features; usually 0
blend: auto  # whether a table's networks distil a blend with a Gaussian process and extra trees
batch_norm: auto  # batch normalisation, which is folded into the stored weights; usually off
probe: false  # whether to freeze the layers and train only a linear head
shift: 0  # the maximum random shift of images and signals, in pixels
flip: false  # whether to flip images horizontally with probability 0.5
augment: auto  # whether labelled samples are replaced by augmented views; usually off
label_smoothing: 0.0  # the fraction of each label's probability that is distributed over all classes
patience: null  # early stopping: the maximum number of epochs without a better validation result
