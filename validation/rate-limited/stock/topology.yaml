# Drafted by moesim measure for CPU processes and gloo: it says nothing about any GPU.
# A 'GPU' here is one process, and rates are 1.5 times the best that was measured.
version: 1
name: cpu
generation: cpu
sms: 1
memory_gib: 23.5
bf16_tflops: 0.248
hbm_tb_per_s: 0.0628
nvlink_gb_per_s: 62.8
nic_gbps: 0.0215
gpus_per_node: 1
nics_per_node: 1
fabric: fat-tree
usd_per_gpu_hour: 0
