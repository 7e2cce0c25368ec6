# The quickstart with 200 labels, and a guarantee from the training rows themselves. Offline.
extends: quickstart
experiment: pacbayes
data: {train_size: 200}
algorithm:
  name: pacbayes
  source: {objective: certified, batch_size: 64, learning_rate: 0.01, ramp: 0.3, lam: 0.003}
  prior_size: 40
baselines:
  non_robust: null
