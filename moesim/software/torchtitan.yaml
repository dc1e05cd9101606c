# torchtitan. What it runs is checked against release 0.5's own config classes.
runs:
  schedules: [gpipe, 1f1b, interleaved, zb1p, zbv, dualpipev]
  dispatchers: [alltoall, deepep, hybridep]
  recompute: [full, selective]
  precisions: [bf16, fp8, mxfp8]
  zero_stages: [3]
  cuda_graphs: [full_iteration]
  rank_orders: [tp-cp-ep-dp-pp]
  uneven_rounds: true
defaults:
  zero: 3
behaviour:
  trains_mtp: false
  fp32_router_input: true
  recompute_stops_early: true
