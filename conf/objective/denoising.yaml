# The entire encoder denoises two corrupted views of each sample, with a contrastive loss between samples.
_target_: pretrain_lightning.objectives.TwoViews
lr: 0.002
lr_schedule: one_cycle
weight_decay: 0.05
