"""Text data: document reading, tokenisation, word counts and latent semantic analysis."""
