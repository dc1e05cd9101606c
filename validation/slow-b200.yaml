# The machine of runs.csv's one-node rows. Its products are far slower than those of other B200s.
# Both constants are fitted to its Llama rows with TP under 8, so those rows do not test them.
version: 1
base: b200

constants:
  gemm_bf16_sustained: 0.474
  attention_efficiency: 0.540
