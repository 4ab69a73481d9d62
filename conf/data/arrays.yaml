# .npy or .npz, with samples along the first axis.
name: arrays
path: ???
unlabelled: null  # the path of additional samples without labels
val_path: null
test_path: null
key: null  # the name of the input array in an .npz file
target: null  # the name of the target array in that file, or the path of an .npy file
task: auto
no_label: null  # values that mark unlabelled samples, such as [-1]; [] makes every value a label
time: null  # `row` holds out the last samples
weight: null  # the array name or the path of one weight per sample, as for target
class_weight: null  # balanced, or a mapping such as {fraud: 10}
labels: null  # the number of labels to use; the other samples count as unlabelled
val_labels: null
folds: auto  # the number of cross-validated networks; 0 uses a holdout split instead
split_seed: null
val_fraction: 0.15
test_fraction: 0.15
