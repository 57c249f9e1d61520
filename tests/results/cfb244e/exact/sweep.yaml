name: exact
datasets:
  digits: {clients: 3, rounds: 3}
alphas: [1]
seeds: 2
local_epochs: [1]
strategies: [FedAvg, FedYogi]
replicates: 2
resources: {runs_per_shard: 8}
