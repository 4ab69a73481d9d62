# `likelihood=ais` estimates the log-likelihood by annealed importance sampling, and also computes it exactly if at most 20 binary units have to be enumerated.
steps: 10000  # the number of temperatures of annealed importance sampling
chains: 100  # the number of independent annealing chains
