# Each layer is trained as an RBM, twice.
steps: [rbm, rbm]
epochs: auto
order: layer
