# @package _global_
# The DBM of Salakhutdinov and Hinton (2009), fine-tuned with dropout and adversarially.
defaults:
  - override /data: mnist
  - override /schedule: dbm

batch_size: 256
model: {hidden: [500, 1000]}
schedule: {epochs: [10, 5]}
finetune:
  epochs: 50
  lr: 0.005
  weight_decay: 0.05
  adversarial: 0.1
  input_dropout: 0.25
  dropout: 0.1
  label_smoothing: 0.1
