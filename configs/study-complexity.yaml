# Study: adversarial Rademacher complexity against d. Theorem 7 allows √d for any norm of attack.
# The class is the margins of linear models in the unit ball, so nothing is trained.
experiment: studies
data: {name: synthetic, sources: 0, train_size: 50, test_size: 2}
threat: {name: linf, eps: 0.25}
representation: identity
algorithm: arerm
study:
  vary: data.dimension
  values: [256, 1024, 4096, 16384]
  replicates: 16
  measure: complexity
  bound: complexity_bound
  slope: 1/2
  series:
    linf: {}
    l2: {set: {threat: {name: l2, eps: 0.25}}}
