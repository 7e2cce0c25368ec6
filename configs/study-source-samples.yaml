# Study: MTRL's excess robust risk against n, the rows of each source. Theorem 1 predicts 1/√n or better.
extends: study-target-samples
data: {dimension: 20, sources: 8, source_size: 150}
threat: {eps: 0.06}
study: {vary: data.source_size, values: [30, 75, 190], replicates: 16}
