# Study: A-RERM's gap against n, for a good and a poor auxiliary model. Theorem 3.1 predicts 1/√n.
# At lam 0.1 the correction is tiny, and the gap is the auxiliary model's. At 0.001 it learns.
experiment: studies
data: {name: synthetic, dimension: 10, features: 2, sources: 1, source_size: 200, train_size: 200,
       test_size: 100, noise: 0, margin: 0.5}
threat: {name: linf, eps: 0.01}
auxiliary: sources
representation: identity
loss: logistic
algorithm: {name: arerm, lam: 0.1, source: {lam: 0.0001}}
evaluation: {attacks: [exact_linear], certifiers: []}
baselines: {}
study:
  vary: data.train_size
  values: [25, 100, 400, 1600]
  replicates: 100
  measure: absolute_gap
  bound: htl_theorem_3_1
  slope: -1/2
  series:
    good: {set: {data: {similarity: 1}}}
    poor: {set: {data: {similarity: 0}}}
    good with weak penalty: {set: {data: {similarity: 1}, algorithm: {lam: 0.001}}}
    poor with weak penalty: {set: {data: {similarity: 0}, algorithm: {lam: 0.001}}}
