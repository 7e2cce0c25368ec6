# Study: MTRL's excess robust risk against d, the inputs. √(d C), with a capacity C = d k, is linear.
extends: study-source-samples
data: {features: 2, source_size: 150}
study: {vary: data.dimension, values: [12, 20, 36, 60], slope: 1}
