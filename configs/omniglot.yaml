# Omniglot: 30 background alphabets, then a 5-way 5-shot episode within one evaluation alphabet.
# Give data.path=FOLDER, the folder of images_background.zip and images_evaluation.zip.
# Without it they are downloaded, which needs the extra `vision`. It takes about half an hour.
experiment: omniglot
data: {name: omniglot, ways: 5, shots: 5, rotations: true, augment: {shift: 1, rotate: 10}}
threat: {name: linf, eps: 0.1, domain: [0, 1]}
representation:
  name: cnn
  clip: [0.3, 0.5]
  normalize: false
  channels: [24, 48, 96]
  kernels: [5, 3, 3]
  strides: [2, 1, 1]
  pools: [1, 2, 2]
  features: null
  batch_norm: true
  init_std: 0.1
head: {free_bias: true}
algorithm:
  name: prototypes
  shrink: 0.15
  source: {objective: certified, epochs: 6, learning_rate: 0.008, ramp: 0.05, clean_weight: 0.6}
  target: {objective: certified, lam: 0.3}
evaluation: {source_rows: 0}
baselines:
  scratch:
    attack: {name: pgd, steps: 4}
    algorithm:
      target: {objective: adversarial, min_steps: 400, learning_rate: 0.003, ramp: 0.3, clean_weight: 0,
               lam: 0.001}
  non_robust:
    representation: {clip: null}
    algorithm:
      shrink: 0
      source: {objective: standard, epochs: 2}
      target: {objective: standard, lam: 0.03}
