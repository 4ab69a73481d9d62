# An RBM, by persistent contrastive divergence, for a good generative model.
_target_: pretrain_lightning.RBM
persistent: true
lr: 0.002
lr_schedule: cosine
momentum: 0.0  # With momentum, the weights change faster than the Gibbs chains mix.
