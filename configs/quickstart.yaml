# The whole study in miniature: scikit-learn's digits, no download, about a minute on two cores.
name: quickstart
datasets:
  digits: {clients: 4, rounds: 8}
alphas: [1, 10, 100]
seeds: 3
local_epochs: [2]
strategies: [FedAvg, FedAvgM, FedAdagrad, FedAdam, FedYogi, FedMedian, FedTrimmedAvg, Krum]
replicates: 3 # the same split and initial model in another batch order: the noise floor
valuation: {rule: [own, direction]} # the paper's Shapley values, and our steadier rule
training: {model: mlp, optimizer: adam, lr: 0.003, batch_size: 32}
