# Plain payouts beside three ways to steady them: consensus, FedRandom and neutral valuation.
name: remedies
datasets:
  fashion-mnist: {clients: 4, rounds: 6, train_size: 2000, test_size: 500}
alphas: [1, 10]
seeds: 3
local_epochs: [2]
strategies:
  - FedAvg
  - {name: FedAdam, eta: 0.01}
  - FedYogi
  - FedMedian
  - Krum
  # Two pools, so that FedRandom too has a choice of strategy to be moved by.
  - {name: FedRandom, label: FedRandom-A, pool: [FedAvg, FedYogi, Krum]}
  - {name: FedRandom, label: FedRandom-B, pool: [FedAvg, {name: FedAdam, eta: 0.01}, FedMedian]}
replicates: 4
valuation: {rule: [own, neutral]} # each federation trains once and is valued both ways
training: {model: lenet, lr: 0.003, batch_size: 32}
