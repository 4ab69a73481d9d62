# @package _global_
# Hu et al., "Multi-pretrained Deep Neural Network". The paper states no learning rates or epochs;
# these were chosen on validation data.
defaults:
  - override /data: mnist

batch_size: 256
model:
  hidden: [1000, 1000, 1000]
  activation: sigmoid
schedule:
  epochs: 2
objective:
  rbm: {optimizer: sgd, lr: 0.02, weight_decay: 0.0002}
  dae: {optimizer: sgd, lr: 0.03}
finetune:
  epochs: 10
  optimizer: sgd
  lr: 2.0
  weight_decay: 0.00001
  dropout: 0.0
  # Disable the few-label defaults, so that runs with data.labels also follow the paper.
  input_dropout: 0.0
  batch_norm: false
  virtual: 0.0
  entropy: 0.0
  rounds: 1
