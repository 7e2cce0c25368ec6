# Study: PSAT's gap and stability against eps, beside the slopes of Theorem 4.2 and Lemma 4.1.
extends: study-psat-lam
study: {vary: threat.eps, values: [0.025, 0.05, 0.1, 0.2]}
