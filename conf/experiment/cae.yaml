# @package _global_
# Contractive autoencoders (Rifai et al., 2011), fine-tuned with dropout and adversarially.
defaults:
  - override /data: mnist
  - override /schedule: cae

batch_size: 256
model: {hidden: [1000, 1000], activation: sigmoid}
schedule: {epochs: 8}
finetune:
  epochs: 25
  lr: 0.005
  weight_decay: 0.05
  adversarial: 0.1
  input_dropout: 0.2
  dropout: 0.1
  label_smoothing: 0.1
