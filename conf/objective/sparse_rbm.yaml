# An RBM with the sparsity target that probabilistic max-pooling needs.
_target_: pretrain_lightning.RBM
sparsity: 0.05
lr: 0.002
