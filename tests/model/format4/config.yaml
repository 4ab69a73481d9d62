seed: 0
backbone: auto
teacher: none
text_prefix: null
batch_size: 128
precision: auto
init_from: null
output_dir: outputs
study: f4
objective:
  ae:
    _target_: pretrain_lightning.Autoencoder
    noise: 0.0
    criterion: squared_error
    weight_decay: 0.01
    lr: 0.002
  cae:
    _target_: pretrain_lightning.Autoencoder
    noise: 0.0
    contraction: 0.1
    lr: 0.002
  centred:
    _target_: pretrain_lightning.RBM
    persistent: true
    centred: true
    lr: 0.002
    lr_schedule: cosine
    momentum: 0.0
  columns:
    _target_: pretrain_lightning.objectives.SwapDenoising
    noise: 0.3
    lr: 0.004
    lr_schedule: one_cycle
    weight_decay: 0.05
  contrastive:
    _target_: pretrain_lightning.objectives.TwoViews
    reconstruction: 0.0
    lr: 0.002
    lr_schedule: one_cycle
    weight_decay: 0.05
  dae:
    _target_: pretrain_lightning.Autoencoder
    noise: 0.25
    corruption: masking
    criterion: cross_entropy
    lr: 0.002
  dbm:
    _target_: pretrain_lightning.objectives.DBM
    optimizer: sgd
    lr: 0.02
    lr_schedule: cosine
    momentum: 0.0
    mean_field_steps: 5
    k: 2
  denoising:
    _target_: pretrain_lightning.objectives.TwoViews
    lr: 0.002
    lr_schedule: one_cycle
    weight_decay: 0.05
  distillation:
    _target_: pretrain_lightning.objectives.FeatureDistillation
    lr: 0.003
    lr_schedule: one_cycle
    weight_decay: 0.05
  grbm:
    _target_: pretrain_lightning.RBM
    learn_variance: true
    lr: 0.002
  pcd:
    _target_: pretrain_lightning.RBM
    persistent: true
    lr: 0.002
    lr_schedule: cosine
    momentum: 0.0
  rbm:
    _target_: pretrain_lightning.RBM
    lr: 0.002
    k: 1
  sparse:
    _target_: pretrain_lightning.Autoencoder
    noise: 0.0
    sparsity: 0.05
    lr: 0.002
  sparse_rbm:
    _target_: pretrain_lightning.RBM
    sparsity: 0.05
    lr: 0.002
  unroll:
    _target_: pretrain_lightning.objectives.DeepAutoencoder
    lr: 0.002
    lr_schedule: one_cycle
  wake_sleep:
    _target_: pretrain_lightning.objectives.WakeSleep
    lr: 0.0005
    lr_schedule: cosine
    k: 3
data:
  name: table
  path: sizes.csv
  unlabelled: null
  val_path: null
  test_path: null
  target: kind
  task: auto
  no_label: null
  columns: null
  drop: null
  categorical: null
  text: null
  split: auto
  group: null
  time: null
  decimal: null
  encoding: null
  sheet: null
  weight: null
  class_weight: null
  labels: null
  val_labels: null
  folds: 2
  split_seed: null
  val_fraction: 0.15
  test_fraction: 0.15
finetune:
  epochs: 40
  rounds: auto
  batch_size: auto
  optimizer: adamw
  lr: 0.05
  lr_schedule: one_cycle
  momentum: 0.9
  weight_decay: auto
  input_dropout: auto
  dropout: auto
  dropconnect: 0.0
  adversarial: 0.0
  swap: auto
  column_cost: auto
  virtual: auto
  entropy: auto
  consistency: auto
  pseudo_labels: auto
  blend: auto
  batch_norm: auto
  probe: false
  shift: 0
  flip: false
  augment: auto
  label_smoothing: 0.0
  patience: null
model:
  hidden:
  - 4
  activation: auto
  visible: auto
schedule:
  steps:
  - auto
  epochs: 2
  order: layer
trainer:
  accelerator: cpu
  devices: 1
  strategy: auto
  enable_progress_bar: true
logger:
  name: none
