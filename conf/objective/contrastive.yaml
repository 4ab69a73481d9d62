# The entire encoder minimises a contrastive loss on two corrupted views of each sample, as in SimCLR.
_target_: pretrain_lightning.objectives.TwoViews
reconstruction: 0.0
lr: 0.002
lr_schedule: one_cycle
weight_decay: 0.05
