# The quickstart with 8 sources that share no image, as the first paper's theorems assume. Offline.
extends: quickstart
experiment: quickstart-independent
data: {sources: 8, share_images: false, held_out_share: 0}
bounds: [auto]
baselines:
  non_robust: null
