# Study: A-RERM's excess robust risk at Theorem 3.2's own lam, over the best h of norm at most 1.
# The theorem predicts n^(-1/4) in general, and n^(-1/2) if the auxiliary model's risk is about 1/n.
extends: study-arerm-samples
head: {norm_limit: 1}
algorithm: {lam: theorem}
study:
  values: [100, 700, 5000, 35000]
  replicates: 20
  measure: excess_risk
  bound: htl_theorem_3_2
  series:
    good: {slope: -1/2, bound: null}
    poor: {slope: -1/4}
    poor with weak penalty: null
    good with a fixed risk: null
    poor with a fixed lam:
      control: true
      slope: -1/4
      bound: null
      scale: {data.flip: -1}
      set: {data: {similarity: 0}, algorithm: {lam: 1}}
