"""Reading of a user's tensors, Datasets and DataLoaders, shared by all interfaces."""
