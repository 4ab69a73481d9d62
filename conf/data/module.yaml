# Any LightningDataModule. Add its arguments as +data.name=value.
_target_: ???  # the class of a LightningDataModule
input: null  # the index or key of the input in a batch
task: auto
no_label: null  # values that mark unlabelled samples, such as [-1]; [] makes every value a label
class_weight: null  # balanced, or a mapping such as {fraud: 10}
labels: null  # the number of labels to use; the other samples count as unlabelled
val_labels: null
folds: auto  # the number of cross-validated networks; 0 uses a holdout split instead
split_seed: null
val_fraction: 0.15
test_fraction: 0.15
