# The entire encoder predicts the features of `teacher`, from corrupted views for images.
_target_: pretrain_lightning.objectives.FeatureDistillation
lr: 0.003
lr_schedule: one_cycle
weight_decay: 0.05
