# NVIDIA DGX A100: eight A100 SXM 80 GB, HDR InfiniBand.
version: 1

generation: ampere        # selects the kernel and link constants
bf16_tflops: 312          # data sheet, dense
fp8_tflops: 0             # no FP8
sms: 108
memory_gib: 79.1          # usable, a little under the data sheet's figure
hbm_tb_per_s: 2.039
rated_power_w: 400
host_link_gb_per_s: 32

gpus_per_node: 8
nodes_per_domain: 1       # nodes joined by the scale-up links
nvlink_gb_per_s: 300      # one GPU, each direction
nvlink_kind: switch

nics_per_node: 8
nic_gbps: 200             # each NIC
fabric: rail              # or fat-tree
nodes_per_leaf: 32
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 1.3     # a placeholder; set yours
