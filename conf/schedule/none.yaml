# The control: no pretraining, and no term on unlabelled samples.
steps: []
epochs: auto
order: layer
