"""Supervised task losses and semi-supervised loss terms, independent of Lightning."""
