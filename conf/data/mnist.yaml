# Handwritten digits of 28×28 pixels, which are downloaded once.
name: mnist
root: null  # the folder of the IDX files; by default, the user's cache
url: null  # a mirror to download them from
binarise: null  # `threshold` or `sample`
labels: null  # use only so many labels; the other rows count as unlabelled
val_labels: null
split_seed: null
