# Online if you are logged in, and otherwise offline.
name: wandb
project: pretrain-lightning  # the project in wandb
entity: null  # the user or team in wandb
tags: []  # tags for every run
upload_weights: false  # whether to upload the model too
