# @package _global_
# An RBM small enough to compute its exact likelihood (Melchior et al., 2016).
defaults:
  - override /data: mnist
  - override /likelihood: ais

batch_size: 100
data: {binarise: threshold}
model: {hidden: [16]}
schedule: {steps: [centred], epochs: 50}
objective:
  centred: {optimizer: sgd, lr: 0.05}
finetune: {epochs: 0}
