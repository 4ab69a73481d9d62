# A shallow baseline: gradient-boosted trees.
defaults: [none, _self_]
baseline: boosting
