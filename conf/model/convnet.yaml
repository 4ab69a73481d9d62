# Two convolutions and a dense layer.
hidden:
  - {size: 32, kernel: 5, padding: 2, pool: 2, pooling: max}
  - {size: 64, kernel: 5, padding: 2, pool: 2, pooling: max}
  - 256
activation: auto
visible: auto
