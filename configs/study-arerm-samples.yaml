# Study: A-RERM's gap against n. Theorem 3.1 predicts 1/n if the auxiliary model's robust risk is
# about 1/n, and else 1/√n. The classes lie far apart, but about one label in a sample is flipped,
# so a model of the right direction has a risk of about 5/n. The poor model is orthogonal to it.
experiment: studies
data: {name: synthetic, dimension: 5, features: 2, sources: 1, source_size: 800, train_size: 200,
       test_size: 20, noise: 0, margin: 3, flip: 0.01, similarity: 1}
threat: {name: l2, eps: 0.1}
auxiliary: sources
representation: identity
loss: squared_hinge
algorithm: {name: arerm, lam: 3, source: {lam: 0.001}}
evaluation: {attacks: [exact_linear], certifiers: []}
baselines: {}
study:
  vary: data.train_size
  values: [100, 400, 1600, 6400]
  replicates: 100
  measure: absolute_gap
  bound: htl_theorem_3_1
  slope: -1
  series:
    good: {scale: {data.flip: -1}}
    poor: {slope: -1/2, scale: {data.flip: -1}, set: {data: {similarity: 0}}}
    poor with weak penalty:
      {slope: -1/2, scale: {data.flip: -1}, set: {data: {similarity: 0}, algorithm: {lam: 0.01}}}
    good with a fixed risk: {control: true}
