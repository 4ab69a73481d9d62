# @package _global_
# CIFAR-10 as image directories: data.path=cifar/train data.test_path=cifar/test.
defaults:
  - override /data: images
  - override /model: alexnet32

backbone: none
batch_size: 128
data: {val_fraction: 0.04}
schedule: {epochs: 1}
finetune:
  epochs: 12
  lr: 0.005
  weight_decay: 0.1
  batch_norm: true
  input_dropout: 0.0
  dropout: 0.1
  label_smoothing: 0.1
  shift: 2
  flip: true
  # With data.labels, only unlabelled samples are strongly augmented, as in FixMatch.
  augment: false
  entropy: 0.0
