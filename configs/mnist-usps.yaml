# A robust CNN of MNIST's central 20×20 pixels, adapted to 100 labelled USPS digits.
# Give data.path=FOLDER and data.source.path=FOLDER, the folders of USPS and MNIST.
# Without them they are downloaded, which needs the extra `vision`.
experiment: mnist-usps
data:
  name: usps
  train_size: 100
  augment: {shift: 1, rotate: 10}
  source: {name: mnist, crop: 20, source_size: 10000}
threat: {name: linf, eps: 0.1, domain: [0, 1]}
auxiliary: sources
representation: {name: cnn, channels: [32, 64], features: 128, normalize: false}
attack: {name: pgd, steps: 3}
algorithm: {name: arerm, biased: true, lam: 1, source: {min_steps: 1500}, target: {batch_size: 32}}
baselines:
  auxiliary: {}
  scratch: {algorithm: {name: scratch, target: {batch_size: 32}}}
  finetune: {algorithm: {name: finetune, target: {batch_size: 32}}}
