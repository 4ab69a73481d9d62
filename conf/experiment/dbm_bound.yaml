# @package _global_
# The DBM of Salakhutdinov and Hinton (2009), as a generative model.
defaults:
  - override /data: mnist
  - override /schedule: dbm
  - override /likelihood: ais

batch_size: 100
data: {binarise: sample}
model: {hidden: [500, 1000]}
schedule: {epochs: [3, 80]}
objective:
  dbm: {lr: 0.05, k: 3, weight_decay: 0.00005, mean_field_steps: 4}
finetune: {epochs: 0}
