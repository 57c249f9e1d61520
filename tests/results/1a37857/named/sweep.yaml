name: named
datasets:
  clinics:
    clients: [a.csv, b.csv, c.csv]
    label: ill
    rounds: 3
seeds: 2
local_epochs: 1
strategies: [FedAvg, FedYogi]
metrics: [auc]
training: {lr: 0.01}
valuation:
  rule: [own, retrain]
  measures: cosine
