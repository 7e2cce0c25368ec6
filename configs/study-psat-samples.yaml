# Study: PSAT's gap and stability against n. Without an attack, section 4 predicts 1/n for both.
# The paper's λ = 2 lam exceeds 2H + 1, and step_constant is below 1/H, as its theorems ask.
experiment: studies
data: {name: synthetic, dimension: 10, features: 2, sources: 1, source_size: 100, similarity: 0.8,
       train_size: 100, test_size: 100}
threat: {name: l2, eps: 0.05}
auxiliary: sources
representation: identity
loss: logistic
attack: exact_linear
algorithm: {name: psat, lam: 2.5, step_constant: 0.2, source: {objective: standard}}
evaluation: {attacks: [exact_linear], certifiers: []}
baselines: {}
study:
  vary: data.train_size
  values: [36, 140, 560]
  replicates: 48
  series:
    # Under attack both bounds have a floor. The gap is held to its bound's own slope on the grid.
    gap: {measure: absolute_gap, bound: htl_theorem_4_2}
    stability: {measure: stability, slope: 0}
    gap without attack:
      {measure: absolute_gap, bound: htl_theorem_4_2, slope: -1, set: {threat: {eps: 0}}}
    stability without attack: {measure: stability, slope: -1, set: {threat: {eps: 0}}}
