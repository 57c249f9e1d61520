# A night's work for 16 cores: 2,016 of paper.yaml's runs, at full size. They are its cheapest, the
# five-client datasets at 10 local epochs. Settings are paper.yaml's, which gives the reasons, so
# more seeds or that whole config reuse these runs. See docs/explanation/papers.md.
name: paper-cpu
datasets:
  mnist: {clients: 5, total_epochs: 120}
  fashion-mnist: {clients: 5, total_epochs: 160}
alphas: [1, 10, 100]
seeds: 42
local_epochs: [10]
strategies:
  - FedAvg
  - {name: FedAvgM, server_learning_rate: 1.0, server_momentum: 0.0}
  - {name: FedAdagrad, eta: 0.1, tau: 1e-9}
  - {name: FedAdam, eta: 0.1, beta_1: 0.9, beta_2: 0.99, tau: 1e-9, bias_correction: false}
  - {name: FedYogi, eta: 0.01, beta_1: 0.9, beta_2: 0.99, tau: 1e-3}
  - FedMedian
  - {name: FedTrimmedAvg, beta: 0.2}
  - {name: Krum, num_malicious_nodes: 0}
paired: false
training: {model: lenet, optimizer: adam, lr: 0.001, batch_size: 256, precision: tf32}
report: {empty: omit}

# These runs share no work, and small shards keep every core busy to the end.
resources: {gpus_per_task: 0, runs_per_shard: 2}
