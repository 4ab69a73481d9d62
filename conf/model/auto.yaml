# Two dense layers, or a small convolutional network for spectrograms with few labels.
hidden: auto  # one entry per layer: its size, or a mapping for a convolution
activation: auto  # `sigmoid`, `tanh`, `relu` or `linear`
visible: auto  # the type of the input units, `sigmoid` or `gaussian`
