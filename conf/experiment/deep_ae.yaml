# @package _global_
# The deep autoencoder of Hinton and Salakhutdinov (2006), with 30 linear code units.
defaults:
  - override /data: mnist
  - override /schedule: deep_ae

batch_size: 256
model: {hidden: [1000, 500, 250, {size: 30, activation: linear}]}
schedule: {epochs: [3, 40]}
objective:
  unroll: {lr: 0.004}
finetune: {epochs: 0}
