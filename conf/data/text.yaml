# A table with a text column, or a directory of documents with one subdirectory per class.
name: text
path: ???
unlabelled: null  # the path of additional documents, for pretraining only
val_path: null
test_path: null
column: null  # the only column of text to read; by default, all columns of free text
target: null
task: auto
no_label: null  # values that mark unlabelled samples, such as [-1]; [] makes every value a label
words: 2000  # the vocabulary size: the number of most frequent words to count
encoding: null
sheet: null
weight: null  # a column with one weight per sample
class_weight: null  # balanced, or a mapping such as {fraud: 10}
labels: null  # the number of labels to use; the other samples count as unlabelled
val_labels: null
folds: auto  # the number of cross-validated networks; 0 uses a holdout split instead
split_seed: null
val_fraction: 0.15
test_fraction: 0.15
