# Deep belief network.
title: dbn
steps: [rbm]
epochs: auto
order: layer
