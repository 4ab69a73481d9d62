# The `auto` batch size and dense layers, as functions of the sample count.
batch_size_factor: 0.8  # the batch size is the power of two nearest to `batch_size_factor` × √samples
min_batch_size: 16  # the lower bound of the batch size
max_batch_size: 512  # the upper bound of the batch size
max_module_batch_size: 64  # the upper bound of your own module's pretraining batch size, which is twice the automatic one
layer_count: 2  # the number of dense layers
width_factor: 4.0  # a layer's width is the power of two nearest to `width_factor` × √samples
max_width_per_input: 24.0  # the upper bound of the width per input, before rounding
min_width: 64  # the lower bound of the width
max_width: 512  # the upper bound of the width
