# Study: MTRL's excess robust risk against the task diversity ν. Theorem 1 predicts 1/ν.
# The less the sources' heads point along the target's, the less they show of what it needs.
extends: study-source-samples
data: {dimension: 12, source_size: 150}
study:
  vary: data.similarity
  values: [0.2, 0.3, 0.42, 0.6]
  against: diversity
  slope: -1
  towards: small
