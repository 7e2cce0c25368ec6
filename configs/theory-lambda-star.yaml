# Theorem 3.2 at its own lam, against the best hypothesis of a synthetic task. Offline.
experiment: theory
seed: 6  # on one shared feature a source agrees with the target or opposes it; here it agrees
data: {name: synthetic, dimension: 10, features: 1, sources: 2, source_size: 60, train_size: 400}
threat: {name: l2, eps: 0.05}
auxiliary: sources
representation: identity
head: {norm_limit: 3}
loss: logistic
algorithm: {name: arerm, lam: theorem}
baselines: {}
