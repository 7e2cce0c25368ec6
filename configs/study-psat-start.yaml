# Study: PSAT against the robust risk of the model that it starts from. The bounds of section 4 have
# a term in the root of that risk. If the start did not matter, every curve here would be flat.
extends: study-psat-samples
data: {noise: 0, margin: 1.5, source_size: 200}
study:
  vary: data.similarity
  values: [1, 0.6, 0]
  replicates: 32
  against: auxiliary_risk
  slope: 1/2
  towards: small
  series:
    stability: {slope: 1/2}
    gap without attack: null
    stability without attack: null
    gap with weak penalty: {measure: absolute_gap, set: {algorithm: {lam: 0.01, step_constant: 0.5}}}
    stability with weak penalty: {measure: stability, set: {algorithm: {lam: 0.01, step_constant: 0.5}}}
