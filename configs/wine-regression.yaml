# Regression: a linear model of white wines' quality, corrected on 40 red wines.
# Give data.path=FOLDER, the folder of winequality-red.csv and winequality-white.csv.
experiment: wine-regression
data:
  name: table
  label_column: quality
  kind: regression
  target_task: winequality-red
  train_size: 40
  duplicates: drop
threat: {name: linf, eps: 0.1, units: std}
auxiliary: sources
representation: {name: identity, normalize: true}
head: {free_bias: true}
algorithm: {name: arerm, lam: cv, beta: cv, lam_grid: [100, 10, 1, 0.1, 0.01]}
baselines:
  auxiliary: {}
  scratch: {algorithm: {lam_grid: [100, 10, 1, 0.1, 0.01]}}
