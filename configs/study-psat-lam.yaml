# Study: PSAT's gap and stability against lam, beside the slopes of Theorem 4.2 and Lemma 4.1.
extends: study-psat-samples
study:
  vary: algorithm.lam
  values: [2.5, 5, 10, 20]
  series:
    gap without attack: null
    stability without attack: null
    gap with weak penalty: null
    stability with weak penalty: null
