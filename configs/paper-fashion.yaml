# A test of one reading of the paper's Table II, on 36 federations of full Fashion-MNIST.
# See docs/explanation/papers.md.
# The reading is `empty: omit` with `round_scale: unit`, on the strategy's own game. It was fitted to
# FedAvg, FedMedian, FedYogi and Krum, with this optimiser and batch size. It holds if the six
# squared distances of FedAdam and FedTrimmedAvg, which it has not seen, miss the published ones
# by less than a factor of 2 in the geometric mean. They miss by 2.5, so it is not adopted.
# These runs' games are in analysis/paper-fashion.
# The data is downloaded once. To use files you have, add `path: FOLDER_OF_IDX_FILES`.
name: paper-fashion
datasets:
  fashion-mnist: {clients: 5, total_epochs: 160}
alphas: [1, 10, 100]
seeds: 3
local_epochs: [10]
strategies:
  - FedAvg
  - {name: FedAdam, eta: 0.1, beta_1: 0.9, beta_2: 0.99, tau: 1e-9, bias_correction: false}
  - {name: FedTrimmedAvg, beta: 0.2}
  - {name: Krum, num_malicious_nodes: 0}
paired: false
training: {model: lenet, optimizer: adam, lr: 0.001, batch_size: 256}
valuation: {rule: [own, neutral]}
report: {empty: omit}
# A shard is one federation, valued both ways.
resources: {runs_per_shard: 2}
