# Contrastive learning of the entire encoder, as in SimCLR.
steps: [contrastive]
epochs: auto
order: layer
