# Study: Theorem 3.1 as in study-arerm-samples, but h lies in the space of a Gaussian kernel.
# The risk has no closed form, so it is measured under attack on 2 n test rows.
extends: study-arerm-samples
data: {flip: 0.02, test_size: 80}
threat: {name: linf, eps: 0.05}
algorithm:
  hypothesis: kernel
  kernel: {bandwidth: 2, approximation: random, features: 16}
  lam: 0.3
  target: {objective: certified}
attack: fgsm
evaluation: {attacks: [fgsm], batch_size: 4096}
study:
  values: [40, 250, 1600]
  replicates: 64
  bound: null
  series:
    good: {scale: {data.test_size: 1}}
    poor: {scale: {data.test_size: 1}}
    poor with weak penalty: null
    good with a fixed risk: null
