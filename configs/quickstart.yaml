# Digits: 40 labels and 32 source tasks give a certified model. Offline, under a minute.
experiment: quickstart
data: {name: digits, sources: 32, source_size: 1200, train_size: 40}
threat: {name: linf, eps: 0.1, domain: [0, 1]}
representation: cnn
loss: logistic
algorithm:
  name: mtrl
  source: {objective: certified}
  target: {objective: certified}
baselines:
  scratch: {algorithm: scratch}
  non_robust: {algorithm: {source: {objective: standard}, target: {objective: adversarial}}}
