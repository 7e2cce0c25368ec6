# An ImageNet ResNet-18 from timm, adapted to three CIFAR-10 classes. It needs the extra `vision`.
# Give data.path=FOLDER, the folder of CIFAR-10. Without it the data are downloaded. Slow on a CPU.
experiment: timm-cifar
data: {name: cifar10, classes: [airplane, frog, ship], shots: 10, test_size: 60}
threat: {name: linf, eps: 0.5/255, domain: [0, 1]}
auxiliary:
  timm: resnet18.a1_in1k
  size: 64
  resize: bilinear
  outputs: {airplane: [404, 895], frog: [30, 31, 32], ship: [510, 628, 814]}
attack: fgsm
algorithm: {name: arerm, biased: true, target: {epochs: 10}}
evaluation: {attacks: [{name: pgd, steps: 5}], certifiers: []}
