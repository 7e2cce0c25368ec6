# DINOv2, which is not robust, teaches a small robust network CIFAR-10 from 100 labels.
# Give data.path=FOLDER, a folder or zip of the images in class folders. Those that are not needed
# for training or testing lose their labels, unless data.unlabelled names another folder.
# It needs the extra `huggingface`, and takes about a quarter of an hour on one core.
experiment: cifar10-distill
data:
  name: images
  train_size: 100
  test_size: 1000
  unlabelled: rest
  unlabelled_size: 4000
  augment: {crop: 2, flip: true}
threat: {name: linf, eps: 2/255, domain: [0, 1]}
auxiliary: {huggingface: facebook/dinov2-small, crop: 32, size: 168}
representation: {name: cnn, channels: [32, 64, 128], strides: [2, 2, 2], features: 128, batch_norm: true}
attack: fgsm
algorithm:
  name: distill
  target: {epochs: 25, optimizer: adamw, weight_decay: 0.1, learning_rate: 0.005, warmup: 0.1, ramp: 0.3}
bounds: [holdout]
baselines:
  certified:
    representation: {channels: [16, 32], strides: [2, 2], init_std: 0.05}
    algorithm: {target: {objective: {name: mtl_ibp, alpha: 0.02}}}
  scratch: {}
