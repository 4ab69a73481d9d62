# An RBM that learns the variance of Gaussian inputs.
_target_: pretrain_lightning.RBM
learn_variance: true
lr: 0.002
