# NVIDIA GH200, four to a node with direct links between them, as in JUPITER. For Alps, set transport: slingshot.
version: 1
base: h100

memory_gib: 95.0          # usable, a little under the data sheet's figure
hbm_tb_per_s: 4.0
host: grace
host_link_gb_per_s: 450
host_memory_gib: 447

gpus_per_node: 4
nvlink_kind: mesh

nics_per_node: 4
nic_gbps: 200             # each NIC
fabric: fat-tree
