# Deep autoencoder.
title: deep_ae
steps: [rbm, unroll]
epochs: auto
order: layer
