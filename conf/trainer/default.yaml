# Any other argument of Lightning's Trainer can be set too.
accelerator: auto  # `cpu`, `cuda` or `mps`
devices: 1  # the number of devices, or a list of device indices
strategy: auto  # `ddp` for several devices
enable_progress_bar: true  # whether to show progress
