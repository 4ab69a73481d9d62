# An autoencoder without input noise, with weight decay.
_target_: pretrain_lightning.Autoencoder
noise: 0.0
criterion: squared_error
weight_decay: 0.01
lr: 0.002
