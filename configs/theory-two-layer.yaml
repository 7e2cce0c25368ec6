# Theorems A.6 and A.7: A-RERM with a two-layer ReLU network under fixed top weights. Offline.
extends: theory-rerm
data: {train_size: 200}
algorithm: {hypothesis: two_layer, width: 16, lam: 0.001}
