# What reduced precision does to shares, beside the noise floor. The runs share their batches, so
# the table of strategy pairs shows the effect of precision alone. tf32 differs on a GPU only.
name: precision
datasets:
  digits: {clients: 4, rounds: 8}
alphas: [1, 10, 100]
seeds: 3
local_epochs: [2]
strategies:
  - {name: FedAvg, label: float32}
  - {name: FedAvg, label: tf32, training: {precision: tf32}}
  - {name: FedAvg, label: bf16, training: {precision: bf16}}
replicates: 3
training: {lr: 0.003, batch_size: 32}
