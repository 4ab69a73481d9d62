# Each layer is trained as a denoising autoencoder.
steps: [dae]
epochs: auto
order: layer
