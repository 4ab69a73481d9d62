# @package _global_
# Permutation-invariant, with 100 labels in total. The settings also apply to data.labels=1000.
defaults:
  - override /data: mnist
  - override /schedule: s

batch_size: 256
data: {labels: 100}
model: {hidden: [400, 250], activation: relu}
schedule: {epochs: 3}
objective:
  dae: {noise: 0.5}
finetune: {epochs: 40, batch_size: 100}
