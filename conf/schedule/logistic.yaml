# A shallow baseline: logistic regression, or ridge regression.
defaults: [none, _self_]
baseline: logistic
