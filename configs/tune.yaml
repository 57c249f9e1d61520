# fedsweep tune configs/tune.yaml
# Searches each strategy's settings on a validation split, and writes a sweep config of the winners.
name: digits
datasets:
  digits: {clients: 4, rounds: 9}
alphas: [1, 10]
seeds: 3
local_epochs: [2]
strategies: [FedAvg, FedAdagrad, FedAdam, FedYogi]
replicates: 2
training: {model: mlp, batch_size: 32}

tune:
  samples: 10 # trials per strategy; the first is the untuned setting
  validation: 0.2 # the part of the training set that scores them
  training:
    lr: {loguniform: [1e-4, 1e-1]}
  strategies: # a built-in strategy that is not listed has a default search
    FedAdam:
      eta: {loguniform: [1e-3, 0.3]}
      beta_1: {choice: [0.0, 0.5, 0.9]}
