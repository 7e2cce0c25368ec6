# Study: MTRL's excess robust risk against m, the target's rows. Theorem 1 predicts 1/√m or better.
# In the control the sources' heads are orthogonal to the target's, so the tasks are not diverse.
experiment: studies
data: {name: synthetic, kind: regression, dimension: 8, features: 3, sources: 12, source_size: 400,
       train_size: 1000, test_size: 200, noise: 0.5}
threat: {name: l2, eps: 0.1}
representation: {name: linear, features: "${data.features}"}
head: {norm_limit: 10}
loss: huber
attack: exact_linear
algorithm:
  name: mtrl
  # Full batches and no penalty: the paper's empirical minimisers, within the norm limit.
  source: {objective: certified, epochs: 120, batch_size: 100000, learning_rate: 0.2, ramp: 0}
  target: {objective: certified, lam: 0}
evaluation: {attacks: [exact_linear], certifiers: []}
baselines: {}
study:
  vary: data.train_size
  values: [12, 30, 75, 190]
  replicates: 24
  measure: excess_risk
  bound: mtrl_theorem_1
  slope: -1/2
  series:
    excess_risk: {}
    unrelated sources: {control: true, bound: null, set: {data: {similarity: 0}}}
