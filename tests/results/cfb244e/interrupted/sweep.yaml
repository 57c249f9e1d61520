name: interrupted
datasets:
  digits: {clients: 2, rounds: 12}
alphas: [1]
seeds: 2
local_epochs: [30]
strategies: [FedAdam]
training: {optimizer: sgd, lr: 0.01}
resources: {cpus_per_task: 2, runs_per_shard: 1, checkpoint_s: 0}
