# Study: does the attack put a floor under PSAT's stability? Lemma 4.1 has one, in proportion to eps.
# The measure is the stability at 400 rows divided by that at 50. With no floor it is about 1/8 at
# every eps. With one it would rise towards 1, at most in proportion to eps.
extends: study-psat-samples
data: {train_size: 400}
threat: {name: linf, eps: 0.05}
study:
  vary: threat.eps
  values: [0.01, 0.04, 0.16]
  replicates: 32
  series:
    gap: null
    gap without attack: null
    stability without attack: null
    stability: {slope: 1, relative_to: {data: {train_size: 50}}}
