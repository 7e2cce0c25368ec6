# A-RERM's theorems, with the guarantees that replace them: bounded inputs, a fixed lam. Offline.
experiment: theory
data: {name: slanted_digits, source_size: 400, train_size: 1000}
threat: {name: linf, eps: 0.03, domain: [0, 1]}
auxiliary: sources
representation: identity
loss: logistic
algorithm: {name: arerm, lam: 1.0}
baselines: {}
