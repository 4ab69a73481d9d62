# Clothing images of 28×28 pixels, downloaded on first use.
name: fashion_mnist
root: null  # the directory of the IDX files; by default, the user's cache
url: null  # the URL of a mirror of the IDX files
binarise: null  # `threshold` or `sample`
labels: null  # the number of labels to use; the other samples count as unlabelled
val_labels: null
split_seed: null
