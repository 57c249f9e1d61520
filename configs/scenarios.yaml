# Do payouts expose a client with wrong labels, one that does not train, or a copy of another?
name: scenarios
datasets:
  digits: {clients: 5, rounds: 6}
alphas: [10]
seeds: 5
local_epochs: [2]
strategies:
  - FedAvg
  - FedMedian
  - {name: FedProx, proximal_mu: 0.1}
  - {name: MultiKrum, num_malicious_nodes: 1, num_nodes_to_select: 3}
splits: [size] # or label, or {sizes: [5, 2, 1, 1, 1]}
scenarios: [clean, {kind: label_noise, rate: 0.5}, free_rider, duplicate] # planted in client 0
training: {lr: 0.003, batch_size: 32}
