# A quick Omniglot: 4 background alphabets, then 10-way 5-shot within one evaluation alphabet.
# Give data.path=FOLDER, the folder of images_background.zip and images_evaluation.zip.
# Without it they are downloaded, which needs the extra `vision`.
experiment: omniglot-small
data: {name: omniglot, sources: 4, rotations: true, ways: 10, shots: 5, augment: {shift: 2}}
threat: {name: linf, eps: 0.03, domain: [0, 1]}
representation: {name: cnn, channels: [8, 16], batch_norm: true}
attack: {name: pgd, steps: 1}
algorithm:
  name: mtrl
  source: {objective: adversarial, epochs: 4, learning_rate: 0.005}
  target: {objective: adversarial, min_steps: 100}
evaluation:
  certifiers: [{name: auto, budget: 1e8}]
  source_rows: 32
