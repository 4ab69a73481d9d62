# One directory per class, or one flat directory for pretraining only.
name: images
path: ???
unlabelled: null  # the path of additional samples without labels
val_path: null
test_path: null
target: null  # files that `suggest` wrote, with their labels filled in
task: auto
size: null  # the longer side in pixels; by default the typical size of the images, up to 64
class_weight: null  # balanced, or a mapping such as {fraud: 10}
labels: null  # the number of labels to use; the other samples count as unlabelled
val_labels: null
folds: auto  # the number of cross-validated networks; 0 uses a holdout split instead
split_seed: null
val_fraction: 0.15
test_fraction: 0.15
