# A sparse autoencoder.
_target_: pretrain_lightning.Autoencoder
noise: 0.0
sparsity: 0.05
lr: 0.002
