# Written by scripts/refit_transfer.py.
parts:
  attention: 0.22
  dense_gemm: 0.114
  expert_gemm: 0.212
  elementwise: 0.15
  all_to_all: 0.659
  tp: 0.249
  dp: 0.253
  offload: 0.674
  waiting: 0.239
  host: 0.152
  bubble: 0.511
overhead_s: 0.203
job: 0.14
per_job_trait: 0.62
per_share: 2.512
settings: 0.099
per_setting: 0.182
