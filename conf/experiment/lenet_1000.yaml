# @package _global_
# LeNet-5 with 1,000 labels in total, and no augmentation.
defaults:
  - override /data: mnist
  - override /model: lenet
  - override /schedule: s

batch_size: 128
data: {labels: 1000}
model: {activation: relu}
schedule: {epochs: 1}
objective:
  dae: {noise: 0.5}
finetune:
  epochs: 18
  batch_size: 64
  augment: false
  input_dropout: 0.3
  consistency: 0.0
  virtual: 0.15
  entropy: 0.3
