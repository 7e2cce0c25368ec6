# Study: A-RERM's gap against the auxiliary model's robust risk. Theorem 3.1 predicts its square root.
extends: study-arerm-samples
study:
  vary: data.similarity
  values: [1, 0.9, 0.75, 0.5, 0]
  against: auxiliary_risk
  slope: 1/2
  towards: small
  series:
    good: null
    poor: null
    good with weak penalty: null
    poor with weak penalty: null
    strong penalty: {}
    weak penalty: {set: {algorithm: {lam: 0.001}}}
