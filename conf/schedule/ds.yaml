# Each layer is trained as an RBM, and then as a denoising autoencoder.
steps: [rbm, dae]
epochs: auto
order: layer
