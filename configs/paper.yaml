# The study of "On the Volatility of Shapley-Based Contribution Metrics in Federated Learning":
# 4 datasets × 3 α × 70 seeds × 3 local epochs × 8 strategies = 20,160 runs.
# See docs/guides/cluster.md.
name: paper
datasets:
  cifar10: {clients: 3, total_epochs: 600}
  cifar100: {clients: 3, total_epochs: 1000}
  mnist: {clients: 5, total_epochs: 120}
  fashion-mnist: {clients: 5, total_epochs: 160}
alphas: [1, 10, 100]
seeds: 70
local_epochs: [2, 5, 10]

# Flower 1.6's defaults, which the paper used.
strategies:
  - FedAvg
  - {name: FedAvgM, server_learning_rate: 1.0, server_momentum: 0.0}
  - {name: FedAdagrad, eta: 0.1, tau: 1e-9}
  - {name: FedAdam, eta: 0.1, beta_1: 0.9, beta_2: 0.99, tau: 1e-9, bias_correction: false}
  - {name: FedYogi, eta: 0.01, beta_1: 0.9, beta_2: 0.99, tau: 1e-3}
  - FedMedian
  - {name: FedTrimmedAvg, beta: 0.2}
  - {name: Krum, num_malicious_nodes: 0}

# This FedAvgM is FedAvg, yet the paper's rows for them differ: its runs did not share batch order.
paired: false

# The paper states neither its client optimiser nor the worth of the empty coalition. Its first
# author's later code has Adam at this rate, and leaves the empty coalition out. The batch size is
# ours. No setting that we have tested reproduces Table II: see docs/explanation/papers.md.
# The fused kernels compute in float32. TF32 is for a card that has it and runs PyTorch's operators.
training: {model: lenet, optimizer: adam, lr: 0.001, batch_size: 256, precision: tf32}
report: {empty: omit}

# Add `accelerator: V100` to hold shards to one kind of card.
resources: {gpus_per_task: 0.25}
