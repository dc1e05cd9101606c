# NVIDIA DGX or HGX H100: eight H100 SXM 80 GB, NDR InfiniBand.
version: 1

generation: hopper        # selects the kernel and link constants
bf16_tflops: 989          # data sheet, dense
fp8_tflops: 1979          # data sheet, dense
sms: 132
memory_gib: 79.1          # usable, a little under the data sheet's figure
hbm_tb_per_s: 3.35
rated_power_w: 700

gpus_per_node: 8
nodes_per_domain: 1       # nodes joined by the scale-up links
nvlink_gb_per_s: 450      # one GPU, each direction
nvlink_kind: switch

nics_per_node: 8
nic_gbps: 400             # each NIC
fabric: rail              # or fat-tree
nodes_per_leaf: 32
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 2.5     # a placeholder; set yours
