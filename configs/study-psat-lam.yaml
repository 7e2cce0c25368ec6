# Study: PSAT's stability as lam shrinks below H. The proof of Theorem 4.3 lets it grow as 1/lam.
# The second series takes constant steps, which add up to enough for that growth to show.
extends: study-psat-samples
data: {train_size: 200}
study:
  vary: algorithm.lam
  values: [0.02, 0.06, 0.18]
  replicates: 32
  measure: stability
  slope: -1
  towards: small
  series:
    gap: null
    stability: null
    gap without attack: null
    stability without attack: null
    shrinking steps: {}
    constant steps: {set: {algorithm: {schedule: constant}}}
