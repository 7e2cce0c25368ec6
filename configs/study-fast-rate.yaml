# Study: Theorem 4 predicts 1/n for a smooth loss on robustly realisable tasks, and else 1/√n.
# All series have the same class and loss, and every task has n rows.
extends: study-target-samples
seed: 1000
data: {kind: binary, dimension: 100, features: 2, sources: 8, source_size: 25,
       train_size: "${data.source_size}"}
threat: {eps: 0.05}
head: {norm_limit: 1.5}
loss: squared_hinge
# The norm limit binds here, and projected Adam would stop beside the minimiser.
algorithm:
  source: {optimizer: sgd, momentum: 0.9, learning_rate: 1.5, epochs: 80}
  target: {lam: 1e-6}  # picks one of the heads that have no loss
study:
  vary: data.source_size
  values: [25, 100, 400]
  replicates: 16
  bound: null
  series:
    excess_risk: null
    unrelated sources: null
    # About the narrowest margin at which a model within the limit has no robust loss.
    realisable: {slope: -1, set: {data: {noise: 0, margin: 7.2}}}
    # Two Gaussians whose distance, and the attack with it, shrinks as 1/√n: a hard task at each n.
    noisy:
      slope: -1/2
      set: {data: {noise: 1000, margin: 2}}
      scale: {data.margin: -1/2, threat.eps: -1/2}
    noisy with a fixed margin: {slope: -1/2, set: {data: {noise: 1000, margin: 2}}}
