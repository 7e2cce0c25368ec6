# Study: A-RERM's gap against the auxiliary model's robust risk. Theorem 3.1 predicts its square root.
# The task stays the same, and the auxiliary model turns away from it.
extends: study-arerm-samples
data: {flip: 0}
study:
  vary: data.similarity
  values: [0.85, 0.7, 0.45, 0]
  replicates: 48
  against: auxiliary_risk
  slope: 1/2
  towards: small
  series:
    good: null
    poor: null
    poor with weak penalty: null
    good with a fixed risk: null
    strong penalty: {}
    weak penalty: {set: {algorithm: {lam: 0.01}}}
