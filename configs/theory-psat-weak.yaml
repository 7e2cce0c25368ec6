# PSAT under a weak penalty, in one shuffled pass: Theorem 4.3. Offline.
extends: theory-psat
algorithm: {lam: 0.1, with_replacement: false}
evaluation: {stability_refits: 0}
