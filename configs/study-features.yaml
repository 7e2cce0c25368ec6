# Study: MTRL's excess robust risk against k, the features. √(k C), with a capacity C = k, is linear.
extends: study-source-samples
data: {sources: 40, source_size: 50, train_size: 100}
study: {vary: data.features, values: [2, 4, 8, 16], slope: 1}
