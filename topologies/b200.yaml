# NVIDIA HGX B200: eight B200 180 GB.
version: 1

generation: blackwell     # selects the kernel and link constants
bf16_tflops: 2250         # data sheet, dense
fp8_tflops: 4500          # data sheet, dense
fp4_tflops: 9000          # data sheet, dense
sms: 148
memory_gib: 178.3         # usable, a little under the data sheet's figure
hbm_tb_per_s: 7.7
rated_power_w: 1000

gpus_per_node: 8
nodes_per_domain: 1       # nodes joined by the scale-up links
nvlink_gb_per_s: 900      # one GPU, each direction
nvlink_kind: switch

nics_per_node: 8
nic_gbps: 400             # each NIC
fabric: rail              # or fat-tree
nodes_per_leaf: 32
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 4.5     # a placeholder; set yours
