# A final step: up-down fine-tuning of a deep belief network.
_target_: pretrain_lightning.objectives.WakeSleep
lr: 0.0005
lr_schedule: cosine
k: 3
