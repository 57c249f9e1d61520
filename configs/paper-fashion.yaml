# 27 of paper.yaml's runs, at full size: the results in docs/paper.md.
# The data is downloaded once. To use files you have, add `path: FOLDER_OF_IDX_FILES`.
name: paper-fashion
datasets:
  fashion-mnist: {clients: 5, total_epochs: 160}
alphas: [1, 10, 100]
seeds: 3
local_epochs: [10]
strategies:
  - FedAvg
  - {name: FedYogi, eta: 0.01, beta_1: 0.9, beta_2: 0.99, tau: 1e-3}
  - {name: Krum, num_malicious_nodes: 0}
paired: false
training: {model: lenet, optimizer: sgd, lr: 0.001, momentum: 0.9, batch_size: 32, precision: tf32}
report: {empty: omit}
resources: {runs_per_shard: 1}
