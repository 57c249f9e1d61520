# The experiment of "Using the Nucleolus for Incentive Allocation in Vertical Federated Learning",
# on its synthetic dataset, which needs no download. vertical-paper.yaml adds the three UCI tables.
#
#   fedsweep run configs/vertical.yaml
kind: vertical
datasets:
  synthetic: {rows: 10000, features: 20, noise: 1.0}
  # Your own table, with the path starting at this file's folder:
  # customers: {path: customers.csv, label: churn, ignore: [customer_id]}
parties: [3, 4, 5] # passive parties, beside the active one
seeds: 10          # each deals the columns anew
repeats: 10        # 70/30 splits per run
metric: f1         # or accuracy, auc
