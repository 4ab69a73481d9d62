# @package _global_
# Krizhevsky et al. (2012) in one tower (Krizhevsky, 2014), with its crops, flips and dropout.
model:
  hidden:
    - {size: 64, kernel: 11, stride: 4, padding: 2, pool: 2, overlap: 1}
    - {size: 192, kernel: 5, padding: 2, pool: 2, overlap: 1}
    - {size: 384, kernel: 3, padding: 1}
    - {size: 256, kernel: 3, padding: 1}
    - {size: 256, kernel: 3, padding: 1, pool: 2, overlap: 1}
    - 4096
    - 4096
  activation: relu
  visible: auto
data: {size: 224}
finetune: {lr: 0.001, batch_norm: true, dropout: 0.5, input_dropout: 0.0, shift: 16, flip: true}
