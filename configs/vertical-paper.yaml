# All four datasets of "Using the Nucleolus for Incentive Allocation in Vertical Federated Learning".
# Put the three tables in data/, beside configs/.
# docs/explanation/papers.md says where to get them.
#
#   fedsweep run configs/vertical-paper.yaml
kind: vertical
datasets:
  synthetic: {rows: 10000, features: 20, noise: 1.0}
  heart:
    path: ../data/processed.cleveland.data # UCI Heart Disease; the label is the last column
    positive: [1, 2, 3, 4]                 # any degree of disease
    categorical: [3, 7, 11, 13]            # cp, restecg, slope, thal
  bank: {path: ../data/bank.csv}           # UCI Bank Marketing
  spambase: {path: ../data/spambase.data}  # UCI Spambase
parties: [3, 4, 5]
seeds: 10
repeats: 10
metric: f1
