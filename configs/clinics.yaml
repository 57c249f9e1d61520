# Four named clients, valued round by round and by retraining. The patients are simulated.
datasets:
  clinics: {path: clinics.csv, clients: {by: clinic}, label: ill, rounds: 15}
seeds: 10
local_epochs: [2]
strategies: [FedAvg, FedYogi]
metrics: [auc]
training: {lr: 0.003, batch_size: 32}
valuation: {rule: [retrain, own, neutral], measures: [cosine]}
