# Replays real routing of ibm-granite/granite-3.1-1b-a400m-instruct (Apache-2.0) on model-written text. Made with:
#   moesim trace capture ibm-granite/granite-3.1-1b-a400m-instruct --dtype float32 \
#     --text examples/granite-text.txt -o examples/granite-trace.npz
model: granite-3.1-1b-a400m
topology: h100
gpus: 16
plan:
  ep: 16
  global_batch: 256
  seq_len: 4096
routing: granite-trace.npz
