# The paper's Fashion-MNIST column at a laptop's size: 48 runs on a tenth of the images.
# The data is downloaded once. To use files you have, add `path: FOLDER_OF_IDX_FILES`.
name: fashion
datasets:
  fashion-mnist: {clients: 5, total_epochs: 20, train_size: 6000, test_size: 1000}
alphas: [1, 10, 100]
seeds: 2
local_epochs: [5]
strategies: [FedAvg, FedAvgM, FedAdagrad, FedAdam, FedYogi, FedMedian, FedTrimmedAvg, Krum]
training: {model: lenet, optimizer: adam, lr: 0.002, batch_size: 32}
