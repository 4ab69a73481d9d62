# A shallow baseline: a support vector machine with a Gaussian kernel.
defaults: [none, _self_]
baseline: svm
