# LeNet-5 (LeCun et al., 1998), for images of at least 12×12 pixels.
hidden:
  - {size: 6, kernel: 5, padding: 2, pool: 2, pooling: mean}
  - {size: 16, kernel: 5, pool: 2, pooling: mean}
  - 120
  - 84
activation: auto
visible: auto
