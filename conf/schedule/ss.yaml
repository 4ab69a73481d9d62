# Each layer is trained as a denoising autoencoder, twice.
steps: [dae, dae]
epochs: auto
order: layer
