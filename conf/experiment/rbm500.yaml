# @package _global_
# The RBM of Salakhutdinov and Murray (2008).
defaults:
  - override /data: mnist
  - override /likelihood: ais

batch_size: 100
data: {binarise: sample}
model: {hidden: [500]}
schedule: {steps: [pcd], epochs: 50}
objective:
  pcd: {k: 2}
finetune: {epochs: 0}
