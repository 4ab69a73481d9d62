# @package _global_
# Stacked denoising autoencoders (Vincent et al., 2010), fine-tuned with dropout.
defaults:
  - override /data: mnist
  - override /schedule: sda

batch_size: 256
model: {hidden: [1000, 1000], activation: sigmoid}
schedule: {epochs: 8}
finetune:
  epochs: 40
  lr: 0.005
  weight_decay: 0.05
  input_dropout: 0.3
  dropout: 0.1
  label_smoothing: 0.1
