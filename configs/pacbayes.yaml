# The quickstart with 200 labels, and a guarantee from the training rows themselves. Offline.
extends: quickstart
experiment: pacbayes
data: {train_size: 200, held_out_share: 0}
bounds: [auto]
algorithm:
  name: pacbayes
  source:
    objective: certified
    min_steps: 1600
    batch_size: 64
    learning_rate: 0.06
    ramp: 0.15
    clean_weight: 0.4
    lam: 0.0003
  prior_size: 40
baselines:
  non_robust: null
