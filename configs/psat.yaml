# PSAT: one pass over 200 slanted digits, from a model of upright ones. Offline, under a minute.
# Gaussian random features keep the smoothness H at 1/2, so step_constant < 1/H, and the paper's
# λ = 2 lam exceeds 2H + 1. The baseline light_penalty has λ < H, and adapts more.
experiment: psat
data: {name: slanted_digits, train_size: 200}
threat: {name: linf, eps: 0.05, domain: [0, 1]}
auxiliary: {sources: upright}
representation: identity
algorithm:
  name: psat
  lam: 1.05
  step_constant: 1
  hypothesis: kernel
  kernel: {name: gaussian, bandwidth: 3, approximation: random, features: 128}
baselines:
  auxiliary: {}
  scratch: {algorithm: {hypothesis: linear, lam: cv}}
  light_penalty: {algorithm: {lam: 0.01}}
