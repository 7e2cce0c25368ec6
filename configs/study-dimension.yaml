# Study: what the attack costs as d grows. Theorem 2 allows it a factor of √d, up to logarithms.
# Each series is MTRL's excess risk under attack, divided by its excess risk with no attack.
# In the first two, eps shrinks so that the attack can always move the true signal by about 0.3
# deviations. In the last, eps is fixed and the attack gains strength, so the ratio should rise.
extends: study-target-samples
data: {dimension: 8, features: 1, sources: 4, source_size: 200, noise: 0.1}
head: {norm_limit: 100}
study:
  vary: data.dimension
  values: [8, 22, 60]
  replicates: 16
  bound: null
  slope: 1/2
  relative_to: {threat: {name: l2, eps: 0}}
  series:
    excess_risk: null
    unrelated sources: null
    l2: {scale: {threat.eps: -1/2}}
    linf: {set: {threat: {name: linf, eps: 0.045}}, scale: {threat.eps: -1}}
    l2 with a fixed eps: {set: {threat: {eps: 0.05}}}
