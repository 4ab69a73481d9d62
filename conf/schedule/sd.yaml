# Each layer is trained as a denoising autoencoder, and then as an RBM.
steps: [dae, rbm]
epochs: auto
order: layer
