# Stacked autoencoders.
title: sae
steps: [ae]
epochs: auto
order: layer
