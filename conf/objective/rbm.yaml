# An RBM, by contrastive divergence.
_target_: pretrain_lightning.RBM
lr: 0.002
k: 1
