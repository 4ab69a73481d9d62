# @package _global_
# The network of Wan et al. (2013), pretrained, with dropout on its inputs, and trained adversarially.
defaults:
  - override /data: mnist
  - override /schedule: s

batch_size: 256
model: {hidden: [800, 800], activation: relu}
schedule: {epochs: 4}
finetune:
  epochs: 20
  lr: 0.003
  weight_decay: 0.05
  adversarial: 0.1
  input_dropout: 0.2
  dropout: 0.0
  dropconnect: 0.3
  label_smoothing: 0.1
