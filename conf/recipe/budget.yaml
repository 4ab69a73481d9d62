# The numbers of optimiser steps and epochs to which `auto` resolves.
cpu_macs: 4.0e+11  # forward multiply-adds of pretraining on a CPU; about 40 seconds on two cores
accelerator_macs: 1.0e+14  # forward multiply-adds of pretraining on any other device
layerwise_fraction: 0.15  # the fraction of the multiply-adds for layer-wise stages, if a stage on the entire encoder follows
min_pretraining_steps: 200  # the lower bound of the pretraining steps derived from the multiply-adds
max_pretraining_steps: 3000  # the upper bound of the pretraining steps derived from the multiply-adds
max_pretraining_epochs: 200  # the upper bound of a stage's epochs derived from the multiply-adds
layerwise_steps: 2500  # the number of steps of each layer-wise stage
max_layerwise_epochs: 15  # the upper bound of a layer-wise stage's epochs
finetune_steps: 8000  # the number of fine-tuning steps, if no other recipe applies
min_finetune_epochs: 5  # the lower bound of the fine-tuning epochs
max_finetune_epochs: 50  # the upper bound of the fine-tuning epochs
fold_step_factor: 2  # with few labels, the total steps of all folds as a multiple of a single network's steps
