"""Features of texts and images, computed by a public checkpoint."""
