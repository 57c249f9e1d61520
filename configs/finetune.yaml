# Fine-tunes a head on a frozen ResNet-18. A worker runs the backbone once on each image, and its
# features serve every epoch, round and coalition. Needs `pip install timm`. The weights (45 MB) and
# the data are downloaded once.
name: finetune
datasets:
  # Augmented images are new in every epoch, so their features could not be kept.
  cifar10: {clients: 5, rounds: 20, train_size: 2500, test_size: 500, augment: false}
alphas: [1]
splits: [label]
seeds: 2
local_epochs: [2]
strategies: [FedAvg, FedYogi, FedMedian, Krum]
training: {model: "pretrained:HeadOnBackbone", lr: 0.003, batch_size: 32}
valuation: {rule: [own, direction]}
save_models: true
