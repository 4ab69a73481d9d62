# A contractive autoencoder.
_target_: pretrain_lightning.Autoencoder
noise: 0.0
contraction: 0.1
lr: 0.002
