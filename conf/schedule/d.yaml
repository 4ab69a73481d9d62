# Each layer is trained as an RBM.
steps: [rbm]
epochs: auto
order: layer
