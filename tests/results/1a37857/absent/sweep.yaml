name: absent
datasets:
  digits: {clients: 9, rounds: 2}
alphas: 1
seeds: 1
replicates: 2
local_epochs: 1
participation: 7
strategies: [FedAvg]
valuation: {budget: 64, method: permutation}
grid:
  training.lr: [0.001, 0.01]
