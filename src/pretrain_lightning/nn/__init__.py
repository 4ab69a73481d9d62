"""Layers, unit types, stacks, matrix products and random sampling. Depends only on torch."""
