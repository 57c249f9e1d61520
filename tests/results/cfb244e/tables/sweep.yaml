datasets:
  clean: {path: clean.csv, label: ill, clients: 2, rounds: 1}
  counted: {path: counted.csv, label: ill, clients: 2, rounds: 1}
alphas: [10]
seeds: 1
local_epochs: [1]
strategies: [FedAvg]
