# Written by scripts/refit_transfer.py.
parts:
  attention: 0.165
  dense_gemm: 0.086
  expert_gemm: 0.148
  elementwise: 0.117
  all_to_all: 0.588
  tp: 0.296
  dp: 0.256
  offload: 0.662
  waiting: 0.227
  host: 0.173
  bubble: 0.458
job: 0.091
per_job_trait: 0.524
per_share: 2.802
settings: 0.084
per_setting: 0.195
