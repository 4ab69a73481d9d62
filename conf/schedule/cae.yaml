# Stacked contractive autoencoders.
title: cae
steps: [cae]
epochs: auto
order: layer
