# Constants of links, NCCL and the dispatchers. See kernels.yaml for the layout.

nvlink_efficiency: {unit: share of link rate, range: [0.02, 1], prior: 0.76,
  fit: {collectives: [ampere, hopper, blackwell]}, about: NCCL's payload rate on the scale-up links}
nic_efficiency: {unit: share of line rate, range: [0.02, 1], prior: 0.88,
  fit: {collectives: [ampere, hopper, blackwell]}, about: NCCL's payload rate on a NIC}
nccl_latency_us: {unit: us, range: [0.5, 5000], prior: 10, fit: {collectives: [ampere, hopper, blackwell]},
  about: The smallest collective inside one domain}
nccl_hop_us: {unit: us, range: [0.01, 2000], prior: 0.6, fit: {collectives: [all]},
  about: Each further rank of a collective}
nic_latency_us: {unit: us, range: [0.5, 5000], prior: 35, fit: {collectives: [ampere, hopper]},
  about: Added when a collective leaves its domain}
nccl_ramp_us: {unit: us, range: [0.01, 5000], prior: 4, fit: {collectives: [ampere, hopper, blackwell]},
  about: Filling NCCL's pipeline costs the geometric mean of this and the transfer time}
nccl_copy_rate: {unit: share of NVLink rate, range: [0.1, 100], prior: 1.3,
  fit: {collectives: [ampere, hopper, blackwell]}, about: What NCCL's channels can copy with a rank's own slice included}
switch_reduce_efficiency: {unit: share of NCCL's rate, range: [0.01, 1], prior: 0.01,
  by_scope: {hopper: 0.8, blackwell: 0.7}, fit: {collectives: [hopper, blackwell]},
  about: All-reduce inside the NVSwitch}
nccl_sms: {unit: SMs, range: [1, 64], prior: 16, about: SMs that an NCCL kernel holds}

deepep_nvlink_efficiency: {unit: share of link rate, range: [0.1, 1], prior: 0.66, fit: {dispatch: [all]},
  about: DeepEP's payload rate on NVLink}
deepep_nic_efficiency: {unit: share of line rate, range: [0.05, 1], prior: 0.91, fit: {dispatch: [all]},
  about: DeepEP's payload rate on a NIC}
deepep_latency_us: {unit: us, range: [1, 500], prior: 40, fit: {dispatch: [all]},
  about: The smallest DeepEP call}
deepep_dispatch_gb_per_sm_s: {unit: GB/s an SM, range: [2, 200], prior: 36, fit: {dispatch: [all]},
  about: What one SM moves in DeepEP's dispatch}
deepep_combine_gb_per_sm_s: {unit: GB/s an SM, range: [2, 200], prior: 30, fit: {dispatch: [all]},
  about: What one SM moves and sums in DeepEP's combine}
deepep_token_bytes: {unit: bytes, range: [100, 50000], prior: 7000, fit: {dispatch: [all]},
  about: Bookkeeping for one copy of a token as the bytes that an SM would move in that time}
deepep_forwarding_slowdown: {unit: ratio, range: [1, 4], prior: 1.5, fit: {dispatch: [all]},
  about: Combine's second reduction on the GPU that forwards between nodes}
deepep_peer_slowdown: {unit: ratio a peer, range: [0.001, 1], prior: 0.09, fit: {dispatch: [all]},
  about: Combine polls each NVLink peer past the eighth}
deepep_overlap: {unit: exponent, range: [1, 30], prior: 8, fit: {dispatch: [all]},
  about: How sharply the largest of the NIC and NVLink and SM limits takes over}

low_latency_us: {unit: us, range: [1, 200], prior: 13, fit: {dispatch: [all]},
  about: The smallest low-latency call}
low_latency_nic_us: {unit: us, range: [0.5, 200], prior: 10, fit: {dispatch: [all]},
  about: Added when it crosses a NIC}
low_latency_nvlink_efficiency: {unit: share of link rate, range: [0.1, 1], prior: 0.55, fit: {dispatch: [all]},
  about: The low-latency kernels' payload rate on NVLink}

hybridep_nvlink_efficiency: {unit: share of link rate, range: [0.1, 1], prior: 0.7, fit: {dispatch: [all]},
  about: HybridEP's payload rate on NVLink}
hybridep_nic_efficiency: {unit: share of line rate, range: [0.05, 1], prior: 0.8, fit: {dispatch: [all]},
  about: HybridEP's payload rate on a NIC}
hybridep_latency_us: {unit: us, range: [1, 1000], prior: 100, fit: {dispatch: [all]},
  about: The smallest HybridEP call}
hybridep_peer_us: {unit: us, range: [0.01, 50], prior: 3, fit: {dispatch: [all]},
  about: Scanning the routing map of each further rank}
hybridep_gb_per_sm_s: {unit: GB/s an SM, range: [2, 400], prior: 50, fit: {dispatch: [all]},
  about: What one SM moves in HybridEP}
hybridep_overlap: {unit: exponent, range: [1, 30], prior: 1.8, fit: {dispatch: [all]},
  about: As deepep_overlap for HybridEP}
