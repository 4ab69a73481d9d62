"""`PretrainCallback` and `pretrain`, which pretrain a user-defined network."""
