# AWS p5.48xlarge: eight H100 with 32 EFA devices.
version: 1
base: h100

nics_per_node: 32
nic_gbps: 100             # each NIC
transport: efa
fabric: fat-tree
