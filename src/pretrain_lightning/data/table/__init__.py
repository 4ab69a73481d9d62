"""Table reading: header detection, cell parsing and column role inference."""
