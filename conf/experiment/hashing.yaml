# @package _global_
# Semantic hashing (Salakhutdinov and Hinton, 2009): 32-bit codes for documents, without labels.
defaults:
  - override /data: text
  - override /schedule: deep_ae

backbone: none
batch_size: 128
model:
  hidden: [250, 250, 32]
schedule:
  epochs: [10, 20]
objective:
  unroll: {binary_code: true, noise: 0.7}
finetune:
  epochs: 0
