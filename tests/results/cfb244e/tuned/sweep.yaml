name: tuned
datasets:
  digits: {clients: 3, rounds: 3}
alphas: [1]
seeds: 2
local_epochs: [1]
strategies: [FedYogi]
tune: {samples: 3, grace_rounds: 1}
