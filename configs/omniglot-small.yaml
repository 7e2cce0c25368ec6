# Omniglot: 10 background alphabets are the sources, and a 5-way 5-shot episode is the target.
# Give data.path=FOLDER, the folder of images_background.zip and images_evaluation.zip.
# Without it they are downloaded, which needs the extra `vision`.
experiment: omniglot-small
data: {name: omniglot, sources: 10, ways: 5, shots: 5, augment: {shift: 2}}
threat: {name: linf, eps: 0.1, domain: [0, 1]}
representation: cnn
algorithm:
  name: mtrl
  source: {objective: certified, epochs: 10, batch_size: 64}
  target: {objective: certified}
