# An RBM with persistent chains, and units centred on their mean activation.
_target_: pretrain_lightning.RBM
persistent: true
centred: true
lr: 0.002
lr_schedule: cosine
momentum: 0.0  # With momentum, the weights change faster than the Gibbs chains mix.
