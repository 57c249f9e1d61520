name: vertical
kind: vertical
datasets:
  patients: {path: table.csv, label: ill}
parties: 2
seeds: 2
repeats: 3
