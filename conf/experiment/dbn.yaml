# @package _global_
# The deep belief network of Hinton et al. (2006), fine-tuned with dropout.
defaults:
  - override /data: mnist
  - override /schedule: dbn

batch_size: 256
model: {hidden: [500, 500, 2000], activation: sigmoid}
schedule: {epochs: 8}
finetune:
  epochs: 40
  lr: 0.005
  weight_decay: 0.05
  input_dropout: 0.3
  dropout: 0.1
  label_smoothing: 0.1
