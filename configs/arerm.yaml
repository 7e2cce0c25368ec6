# A-RERM: a linear model of upright digits, corrected on 40 slanted ones. Offline, under a minute.
experiment: arerm
data: {name: slanted_digits, train_size: 40}
threat: {name: linf, eps: 0.05, domain: [0, 1]}
auxiliary: {sources: upright}
representation: identity
algorithm: {name: arerm, lam: 0.1}
