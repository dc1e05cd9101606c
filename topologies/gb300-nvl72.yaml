# NVIDIA GB300 NVL72: as GB200, with more memory, faster softmax and 800 Gb/s a GPU.
version: 1

generation: blackwell     # selects the kernel and link constants
bf16_tflops: 2500         # data sheet, dense
fp8_tflops: 5000          # data sheet, dense
fp4_tflops: 15000         # data sheet, dense
sms: 152
memory_gib: 277.5         # usable, a little under the data sheet's figure
hbm_tb_per_s: 8.0
rated_power_w: 1200       # at which a GB200 has the same data-sheet rates
power_limit_w: 1400
exp_per_sm_clock: 32      # twice that of earlier GPUs
host: grace

gpus_per_node: 4
nodes_per_domain: 18      # nodes joined by the scale-up links
nvlink_gb_per_s: 900      # one GPU, each direction
nvlink_kind: switch

nics_per_node: 4
nic_gbps: 800             # each NIC
fabric: rail              # or fat-tree
nodes_per_leaf: 18
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 7.0     # a placeholder; set yours
