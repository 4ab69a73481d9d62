# A final step, the default for tables: the entire stack reconstructs swapped columns.
_target_: pretrain_lightning.objectives.SwapDenoising
noise: 0.3
lr: 0.004
lr_schedule: one_cycle
weight_decay: 0.05
