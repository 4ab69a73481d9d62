# @package _global_
# A wider convolutional network without augmentation.
defaults:
  - override /data: mnist
  - override /model: convnet
  - override /schedule: s

batch_size: 128
schedule: {epochs: 1}
finetune: {epochs: 12, lr: 0.003, dropout: 0.5, label_smoothing: 0.1}
