# Stacked denoising autoencoders.
title: sda
steps: [dae]
epochs: auto
order: layer
