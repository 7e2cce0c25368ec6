# Study: MTRL's excess robust risk against the task diversity ν. Theorem 1 allows it to grow as 1/ν.
# The less the sources' heads point along the target's, the less they show of what it needs.
extends: study-source-samples
data: {dimension: 12}
study:
  vary: data.similarity
  values: [0.2, 0.35, 0.6]
  replicates: 48
  against: diversity
  slope: -1
  towards: small
  series: {unrelated sources: null}
