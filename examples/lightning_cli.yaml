seed_everything: 0
trainer:
  max_epochs: 3
  devices: 1
  callbacks:
    - class_path: pretrain_lightning.PretrainCallback
      init_args:
        schedule: ds
        layers: encoder
        freeze_epochs: 1
