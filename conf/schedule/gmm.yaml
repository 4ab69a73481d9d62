# A shallow baseline: a Gaussian mixture for each class.
defaults: [none, _self_]
baseline: gmm
