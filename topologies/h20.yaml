# NVIDIA HGX H20, from secondary sources. Its constants are set by hand from a few kernels. Many have four NICs.
version: 1

generation: hopper        # selects the kernel and link constants
bf16_tflops: 148          # data sheet, dense
fp8_tflops: 296           # data sheet, dense
sms: 78
memory_gib: 95.0          # usable, a little under the data sheet's figure
hbm_tb_per_s: 4.0
rated_power_w: 500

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

usd_per_gpu_hour: 1.2     # a placeholder; set yours

constants:                # with so few tensor cores, neither power nor loads limit them
  gemm_bf16_sustained: 1.2
  gemm_fp8_sustained: 1.2
  gemm_fp8_burst: 1
  gemm_tile_traffic: 0.25
  attention_efficiency: 0.95
  attention_overlap: 3
  mma_sync_share: 1
