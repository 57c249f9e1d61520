name: vertical
kind: vertical
datasets:
  synthetic: {rows: 300, features: 8}
parties: [2, 3]
seeds: 1
repeats: 3
resources: {runs_per_shard: 8}
