"""Random augmentations and corruptions of batches, on their device. Depends only on torch."""
