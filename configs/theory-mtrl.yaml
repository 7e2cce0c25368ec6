# The first paper's theorems in their own setting: a true shared subspace, limited heads. Offline.
experiment: theory
data: {name: synthetic, dimension: 20, features: 3, sources: 8, source_size: 200, train_size: 100}
threat: {name: l2, eps: 0.05}
representation: {name: linear, features: 3}
head: {norm_limit: 10}
loss: logistic
algorithm:
  name: mtrl
  source: {objective: certified, learning_rate: 0.05, min_steps: 300, ramp: 0}
  target: {objective: certified, lam: 0}
baselines: {}
