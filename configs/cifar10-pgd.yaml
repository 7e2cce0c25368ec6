# The usual CIFAR-10 recipe for adversarial training (Rice, Wong and Kolter, 2020). It needs a GPU.
# Give data.path=FOLDER, the folder of CIFAR-10. Without it the data are downloaded.
# docs/training.md has a version that learns in a few minutes on a CPU.
experiment: cifar10-pgd
data: {name: cifar10, validation_size: 1000, augment: {crop: 4, flip: true}}
threat: {name: linf, eps: 8/255, domain: [0, 1]}
representation: preact_resnet
attack: {name: pgd, steps: 10, step_size: 2/255, random_start: true}
algorithm:
  name: scratch
  target:
    objective: adversarial
    epochs: 200
    optimizer: sgd
    learning_rate: 0.1
    momentum: 0.9
    weight_decay: 0.0005
    schedule: multistep
    ramp: 0
    keep: best
evaluation: {certifiers: []}
baselines: {}
bounds: [holdout]
