# `self_training` for a built-in convolutional network with few labels, and otherwise `ds`.
steps: [auto]  # the names of objectives, or mappings with `name` and settings
epochs: auto  # the number of epochs per step and layer; a list has one value per step
order: layer  # the loop order: `layer` runs all steps on each layer, and `pass` runs each step on all layers
