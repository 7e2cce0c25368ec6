# Randomised smoothing on the digits: train under Gaussian noise, and certify the majority vote.
experiment: smoothing
data: {name: digits, sources: 32, source_size: 1200, train_size: 40}
threat: {name: l2, eps: 0.25, domain: [0, 1]}
representation: mlp
algorithm:
  name: mtrl
  source: {objective: noise}
  target: {objective: noise}
evaluation: {certifiers: [smoothing]}
bounds: [holdout]
