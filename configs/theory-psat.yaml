# PSAT under a strong penalty: Lemmas B.4 and 4.1 and Theorems 2.1 and 4.2, with refits. Offline.
experiment: theory
seed: 6  # on one shared feature a source agrees with the target or opposes it; here it agrees
data: {name: synthetic, dimension: 10, features: 1, sources: 1, source_size: 60, train_size: 100}
threat: {name: l2, eps: 0.01}
auxiliary: sources
representation: identity
loss: logistic
attack: exact_linear
algorithm: {name: psat, lam: 2.5, step_constant: 0.5, with_replacement: true}
evaluation: {stability_refits: 4}
baselines: {}
