# One good auxiliary model among four useless ones: a learned β finds it. Offline, under a minute.
experiment: decoys
data: {name: slanted_digits, decoys: 4, train_size: 100}
threat: {name: linf, eps: 0.05, domain: [0, 1]}
auxiliary: sources
representation: identity
algorithm: {name: arerm, beta: learned, lam: cv}
