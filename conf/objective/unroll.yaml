# A final step: trains the entire stack as a deep autoencoder.
_target_: pretrain_lightning.objectives.DeepAutoencoder
lr: 0.002
lr_schedule: one_cycle
