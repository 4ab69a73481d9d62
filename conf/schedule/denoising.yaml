# Denoising and contrastive learning of the entire encoder.
steps: [denoising]
epochs: auto
order: layer
