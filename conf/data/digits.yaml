# The 1,797 digits of 8×8 pixels that are bundled with scikit-learn.
name: digits
binarise: null  # `threshold` or `sample`
labels: null  # the number of labels to use; the other samples count as unlabelled
val_labels: null
split_seed: null
val_fraction: 0.15
test_fraction: 0.15
