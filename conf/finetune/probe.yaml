# A linear model and nearest neighbours on frozen features.
defaults:
  - default

probe: true
