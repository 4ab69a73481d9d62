# @package _global_
# LeNet-5 without augmentation.
defaults:
  - override /data: mnist
  - override /model: lenet
  - override /schedule: s

batch_size: 128
schedule: {epochs: 1}
finetune: {epochs: 20}
