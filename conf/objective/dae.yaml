# A denoising autoencoder.
_target_: pretrain_lightning.Autoencoder
noise: 0.25
corruption: masking  # or gaussian, salt_and_pepper
criterion: cross_entropy  # or squared_error
lr: 0.002
