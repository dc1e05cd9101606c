# AMD MI300X: eight GPUs in a full mesh of 64 GB/s links, so small groups get less bandwidth.
# Only its best GEMM rate is measured.
version: 1

generation: cdna3         # selects the kernel and link constants
bf16_tflops: 1307         # data sheet, dense
fp8_tflops: 2610          # data sheet, dense
sms: 304
memory_gib: 191.5         # usable, a little under the data sheet's figure
hbm_tb_per_s: 5.3
rated_power_w: 750

gpus_per_node: 8
nodes_per_domain: 1       # nodes joined by the scale-up links
nvlink_gb_per_s: 448      # one GPU, each direction
nvlink_kind: mesh

nics_per_node: 8
nic_gbps: 400             # each NIC
fabric: rail              # or fat-tree
nodes_per_leaf: 32
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 2.2     # a placeholder; set yours
