# A final step: trains the entire stack as a deep Boltzmann machine.
_target_: pretrain_lightning.objectives.DBM
optimizer: sgd  # AdamW cancels the centring, and creates modes that the Gibbs chains never reach.
lr: 0.02
lr_schedule: cosine
momentum: 0.0  # With momentum, the weights change faster than the Gibbs chains mix.
mean_field_steps: 5
k: 2
