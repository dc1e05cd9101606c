# The machine of runs.csv's one-node rows. Its BF16 GEMMs are far slower than those of other B200s.
version: 1
base: b200

constants:
  gemm_bf16_sustained: 0.4537
