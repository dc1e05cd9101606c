# AMD MI355X: eight GPUs in a full mesh of 76.8 GB/s links. From its data sheet; no measurement covers it.
version: 1

generation: cdna4         # selects the kernel and link constants
bf16_tflops: 2517         # data sheet, dense
fp8_tflops: 5033          # data sheet, dense
fp4_tflops: 10066         # data sheet, dense
sms: 256
memory_gib: 287.5         # usable, a little under the data sheet's figure
hbm_tb_per_s: 8.0
rated_power_w: 1400

gpus_per_node: 8
nodes_per_domain: 1       # nodes joined by the scale-up links
nvlink_gb_per_s: 537.6    # one GPU, each direction
nvlink_kind: mesh

nics_per_node: 8
nic_gbps: 400             # each NIC
transport: roce
fabric: rail              # or fat-tree
nodes_per_leaf: 32
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 4.0     # a placeholder; set yours
