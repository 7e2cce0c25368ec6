# Study: what the attack costs the target's head as k grows. Theorem 2 allows it a factor of √k.
# Each series is MTRL's excess risk under attack, divided by its excess risk with no attack.
# In the second, the attack itself grows as √k, so the ratio should rise.
extends: study-target-samples
data: {dimension: 16, sources: 24, source_size: 150, train_size: 100, noise: 0.1}
threat: {eps: 0.07}
study:
  vary: data.features
  values: [2, 5, 12]
  replicates: 16
  bound: null
  slope: 1/2
  relative_to: {threat: {eps: 0}}
  series:
    excess_risk: null
    unrelated sources: null
    fixed attack: {}
    growing attack: {set: {threat: {eps: 0.04}}, scale: {threat.eps: 1/2}}
