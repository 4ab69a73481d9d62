"""Training for every interface: the run spec, its pretraining plan, and the stages."""
