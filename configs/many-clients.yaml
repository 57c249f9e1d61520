# Fifty clients have 10^15 coalitions, so each round's Shapley values are estimated from 1,024.
name: many-clients
datasets:
  digits: {clients: 50, rounds: 8}
alphas: [1, 10]
seeds: 1
local_epochs: [5]
strategies: [FedAvg, FedYogi]
replicates: 2
training: {model: mlp, lr: 0.01, batch_size: 32}
valuation: {budget: 1024, method: regression}
