# NVIDIA GB200 NVL72: racks of 18 trays, four GPUs each, in one NVLink domain.
version: 1

generation: blackwell     # selects the kernel and link constants
bf16_tflops: 2500         # data sheet, dense
fp8_tflops: 5000          # data sheet, dense
fp4_tflops: 10000         # data sheet, dense
sms: 152
memory_gib: 185.0         # usable, a little under the data sheet's figure
hbm_tb_per_s: 8.0
rated_power_w: 1200
host: grace
host_link_gb_per_s: 225
host_memory_gib: 894

gpus_per_node: 4
nodes_per_domain: 18      # nodes joined by the scale-up links
nvlink_gb_per_s: 900      # one GPU, each direction
nvlink_kind: switch

nics_per_node: 4
nic_gbps: 400             # each NIC
fabric: rail              # or fat-tree
nodes_per_leaf: 18
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 5.5     # a placeholder; set yours
