# @package _global_
# Permutation-invariant MNIST: no convolution, and no geometric augmentation.
defaults:
  - override /data: mnist
  - override /schedule: s

batch_size: 256
model: {hidden: [600, 300], activation: relu}
schedule: {epochs: 3}
objective:
  dae: {noise: 0.5}
finetune:
  epochs: 40
  batch_size: 100
  weight_decay: 0.1
  virtual: 0.2
  input_dropout: 0.3
  dropout: 0.0
