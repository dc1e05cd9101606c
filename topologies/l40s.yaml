# Eight NVIDIA L40S on PCIe Gen4, with no NVLink. Servers differ in their NICs; set yours.
version: 1

generation: ada           # selects the kernel and link constants
bf16_tflops: 362          # data sheet, dense
fp8_tflops: 733           # data sheet, dense
sms: 142
memory_gib: 44.4          # usable, a little under the data sheet's figure
hbm_tb_per_s: 0.864
rated_power_w: 350
host_link_gb_per_s: 32
host_memory_gib: 1024

gpus_per_node: 8
nodes_per_domain: 1       # nodes joined by the scale-up links
nvlink_gb_per_s: 32       # one GPU, each direction
nvlink_kind: pcie
pcie_host_gb_per_s: 22    # from all-to-alls on one server: 4.5 GB/s a GPU on four, 2.0 on eight

nics_per_node: 2
nic_gbps: 200             # each NIC
fabric: fat-tree          # or rail
nodes_per_leaf: 32
oversubscription: 1       # 1 is non-blocking
pxn: true                 # cross-rail traffic changes rail over the scale-up links

usd_per_gpu_hour: 1.0     # a placeholder; set yours
