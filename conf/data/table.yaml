# CSV, TSV, Parquet or Excel.
name: table
path: ???  # a file or a directory; for tables, also a list of files
unlabelled: null  # the path of additional samples without labels
val_path: null  # the path of a validation set, which replaces `val_fraction`
test_path: null  # the path of a test set, which replaces `test_fraction`
target: null  # a column, a list of columns, an array, or files that `suggest` wrote; without a target, the run only pretrains
task: auto  # `classification`, `multilabel` or `regression`, if the target is ambiguous
no_label: null  # values that mark unlabelled samples, such as `[-1]`; `[]` makes every value a label
columns: null  # the only columns to use as inputs
drop: null  # columns to exclude
categorical: null  # columns to read as categories, even if they are numeric
text: null  # columns to read as free text, even if their values are short or repeated
split: auto  # `auto` splits by time or by entity if a column holds one; `random` does not
group: null  # a column of group identifiers; no group is split across partitions
time: null  # a time column whose latest samples are held out, or `row` for the row order
decimal: null  # the decimal separator, `point` or `comma`, if the file is ambiguous
encoding: null  # the text encoding, if the file is ambiguous
sheet: null  # the sheet of a workbook
weight: null  # a column or an array with one weight per sample
class_weight: null  # `balanced`, or a mapping such as `{fraud: 10}`
labels: null  # the number of labels to use; the other samples count as unlabelled
val_labels: null  # the number of validation labels to use, which may then select an epoch
folds: auto  # the number of cross-validated networks, which are averaged; 0 uses a holdout split instead
split_seed: null  # a seed that fixes the split for all values of `seed`
val_fraction: 0.15  # the fraction of the labelled samples for validation, without folds
test_fraction: 0.15  # the fraction of the labelled samples for testing
