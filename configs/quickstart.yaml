# Digits: 40 labels and 64 source tasks give a certified model. Offline, under a minute.
experiment: quickstart
data: {name: digits, sources: 64, source_size: 1200, train_size: 40, held_out_share: 0.5}
threat: {name: linf, eps: 0.1, domain: [0, 1]}
representation: {name: cnn, channels: [16], strides: [1], features: 128, batch_norm: true, init_std: 0.2}
loss: logistic
algorithm:
  name: mtrl
  source:
    objective: certified
    min_steps: 800
    batch_size: 64
    learning_rate: 0.06
    ramp: 0.15
    clean_weight: 0.4
    lam: 0.0003
  source_prior: true
  target: {objective: certified, lam: 0.01, min_steps: 100}
bounds: [auto, new_task]
baselines:
  scratch: {algorithm: {name: scratch, target: {lam: 0.003}}}
  non_robust:
    # The tighter certifiers would take a third of the run, to prove about 1% of this model's rows.
    evaluation: {certifiers: [interval]}
    algorithm:
      name: mtrl
      source: {objective: standard, min_steps: 300}
      target: {objective: adversarial, min_steps: 60}
