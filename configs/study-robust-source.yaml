# Study: does the representation have to be trained under attack? The target's head always is.
# A part of each feature is fragile: it is spread over many inputs, where an linf attack undoes it.
# An l2 attack treats all directions alike, so there a standard representation should do as well.
extends: study-target-samples
seed: 1000
data: {kind: binary, dimension: 64, features: 2, sources: 8, fragile: 0.3, margin: 0.5}
threat: {name: linf, eps: 0.027}
head: {norm_limit: 100}
loss: logistic
# While the heads still grow, projected Adam turns the representation away from the minimiser.
algorithm: {source: {optimizer: sgd, momentum: 0.9, learning_rate: 3, epochs: 120, ramp: 0.5}}
study:
  vary: data.source_size
  values: [40, 110, 300]
  replicates: 16
  bound: null
  series:
    excess_risk: null
    unrelated sources: null
    robust sources: {}
    standard sources: {control: true, set: {algorithm: {source: {objective: standard}}}}
    standard sources under l2:
      set: {algorithm: {source: {objective: standard}}, threat: {name: l2, eps: 0.05}}
