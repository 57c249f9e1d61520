# Compares every built-in valuation method, in about ten minutes on two cores.
# See docs/guides/compare-methods.md.
name: methods
datasets:
  digits: {clients: 7, rounds: 8}
alphas: [2]
seeds: 20
local_epochs: [2]
strategies: [FedAvg, FedYogi, FedMedian]
replicates: 2
scenarios:
  - clean # the control for the others
  - {kind: label_noise, rate: 0.5, clients: [0, 1]}
  - {kind: feature_noise, scale: 2, clients: [0, 1]}
  - {kind: free_rider, clients: [0, 1]}
  - {kind: replay, clients: [0, 1]}
training: {lr: 0.005, batch_size: 32}
valuation:
  rule: [own, neutral, direction, retrain] # retraining gives the ground truth and the removal curves
  measures: [cosine]
report:
  concept: [shapley, prenucleolus] # Banzhaf and leave-one-out are always compared
  estimator_budget: [44, 64, 96] # of the 128 coalitions
