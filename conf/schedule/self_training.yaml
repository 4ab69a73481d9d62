# No pretraining; unlike the control, fine-tuning uses the terms on unlabelled samples.
title: self_training
steps: []
epochs: auto
order: layer
