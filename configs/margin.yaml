# A linear model whose margins on its own training rows guarantee its robust error. Offline.
experiment: margin
data:
  name: synthetic
  dimension: 50
  features: 2
  sources: 8
  source_size: 500
  train_size: 5000
  test_size: 5000
threat: {name: linf, eps: 0.002}
representation: {name: linear, features: 2}
algorithm:
  name: mtrl
  source: {objective: certified, min_steps: 300, learning_rate: 0.03}
  target: {objective: certified, lam: 0.0001}
baselines: {}
