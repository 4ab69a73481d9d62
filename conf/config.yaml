defaults:
  - _self_
  - generated  # `study`, a timestamp; and `objective.*`, from the files in objective/
  - data: digits
  - finetune: default
  - model: auto  # After data and finetune, since a model preset may override their settings.
  - schedule: auto
  - likelihood: null
  - trainer: default
  - logger: wandb
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0  # the seed of the split, the initial weights, the batch order and the noise
backbone: auto  # a frozen pretrained encoder of text or images: none, NAME or NAME@REVISION on the Hub, or a directory
teacher: none  # a pretrained encoder, as for `backbone`, that is distilled into the network and not needed for prediction
text_prefix: null  # a prefix of each text for the backbone or teacher, such as "query: " for e5; null is the checkpoint's default prompt
batch_size: auto  # the number of samples per batch
precision: auto  # the precision of matrix products, float32 or bfloat16; weights are always float32
init_from: null  # a finished run, whose pretrained weights replace the schedule
output_dir: outputs  # the directory into which studies are written

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}/${study}/launcher
    subdir: .
  job:
    name: pretrain
  help:
    template: |
      Pretrain a network layer by layer, fine-tune it, and report.

        pretrain-lightning train schedule=ds
        pretrain-lightning train schedule=none,ds 'seed=range(10)' -m
        pretrain-lightning train data=table data.path=penguins.csv data.target=species

      In a schedule's name, d is an RBM and s is a denoising autoencoder.
      -m runs every combination. Naming a study again, with study=NAME, continues it.

      Choose with group=option:
      $APP_CONFIG_GROUPS
      Change with key=value:
      $CONFIG
