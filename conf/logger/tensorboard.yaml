# Event files in the run directory.
name: tensorboard
