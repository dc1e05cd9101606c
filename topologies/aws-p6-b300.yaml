# AWS p6-b300.48xlarge: eight B300 with 16 EFA devices.
version: 1
base: b300

nics_per_node: 16
nic_gbps: 400             # each NIC
transport: efa
fabric: fat-tree
