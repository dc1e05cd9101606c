# NVIDIA HGX B300: as B200, with more memory, faster softmax and 800 Gb/s a GPU.
version: 1
base: b200
fp4_tflops: 13500         # data sheet, dense

memory_gib: 268.0         # usable, a little under the data sheet's figure
hbm_tb_per_s: 7.75
exp_per_sm_clock: 32      # twice that of earlier GPUs
power_limit_w: 1100       # for the data-sheet rates that a B200 has at 1,000 W

nic_gbps: 800             # each NIC

usd_per_gpu_hour: 6.0     # a placeholder; set yours
