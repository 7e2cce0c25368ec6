# Study: MTRL's excess robust risk against n, the rows of each source. Theorem 1 predicts 1/√n.
extends: study-target-samples
data: {dimension: 20, sources: 8}
study: {vary: data.source_size, values: [30, 60, 120, 240], replicates: 192}
