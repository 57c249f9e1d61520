name: sampled
datasets:
  digits: {clients: 7, rounds: 2}
alphas: [1]
seeds: 1
local_epochs: [1]
strategies: [FedAvg, FedYogi]
valuation: {budget: 48}
resources: {runs_per_shard: 8}
