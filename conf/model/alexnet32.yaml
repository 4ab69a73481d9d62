# AlexNet's five convolutions and two dense layers, scaled down for 32×32 pixels.
hidden:
  - {size: 32, kernel: 3, padding: 1, pool: 2}
  - {size: 96, kernel: 3, padding: 1, pool: 2}
  - {size: 128, kernel: 3, padding: 1}
  - {size: 128, kernel: 3, padding: 1}
  - {size: 96, kernel: 3, padding: 1, pool: 2}
  - 256
  - 256
activation: relu
visible: auto
