# Study: Theorem 4 predicts 1/n for a smooth loss on robustly realisable tasks, and else 1/√n.
# Every task has n rows. With the margin, a head of length 6.4 has no robust loss at all.
extends: study-target-samples
data: {kind: binary, features: 2, sources: 6, source_size: 100, train_size: "${data.source_size}"}
head: {norm_limit: 8}
loss: squared_hinge
algorithm: {source: {epochs: 240}}
study:
  vary: data.source_size
  values: [25, 50, 100, 200]
  replicates: 64
  bound: mtrl_theorem_4
  series:
    realisable: {slope: -1, set: {data: {noise: 0, margin: 0.5}}}
    noisy: {slope: -1/2, set: {data: {noise: 1}}}
