# Constants of links, NCCL and the dispatchers. See kernels.yaml for the layout.

nvlink_efficiency: {unit: share of link rate, range: [0.001, 1], prior: 0.78, fit: {collectives: [all]},
  about: NCCL's payload rate on the scale-up links}
nic_efficiency: {unit: share of line rate, range: [0.001, 1], prior: 0.92, spread: 2,
  by_scope: {efa: 0.83}, fit: {collectives: [all]},
  about: NCCL's payload rate on a NIC}
nccl_latency_us: {unit: us, range: [0.5, 5000], prior: 10,
  by_scope: {hopper: 6}, fit: {collectives: [all, hopper]},
  about: The smallest collective inside one domain}
nic_latency_us: {unit: us, range: [0.5, 5000], prior: 20,
  by_scope: {roce: 10, slingshot: 10, efa: 27}, fit: {collectives: [all]},
  about: Added when a collective leaves its domain}
nic_peer_us: {unit: us, range: [0, 2000], prior: 0, by_scope: {efa: 3.5, slingshot: 3.5},
  about: Added for each peer of an all-to-all that is reached through libfabric}
nccl_proxy_us: {unit: us, range: [0.1, 5000], prior: 30, fit: {collectives: [all]},
  about: Added again to sends between pairs as the host posts each one to the NIC}
nccl_peer_us: {unit: us, range: [0.01, 2000], prior: 0.3, fit: {collectives: [all]},
  about: Each peer of an all-to-all}
nccl_ramp_us: {unit: us, range: [0.01, 5000], prior: 12,
  by_scope: {ampere: 25}, fit: {collectives: [all, ampere]},
  about: Filling NCCL's pipeline costs the geometric mean of this and the transfer time}
nccl_copy_gb_per_s: {unit: GB/s, range: [0.01, 100000], prior: 650,
  by_scope: {ampere: 400, blackwell: 850}, fit: {collectives: [ampere, hopper, blackwell]},
  about: What NCCL's channels can copy in sends between pairs with a rank's own slice included}
nccl_bulk_us: {unit: us, range: [0.1, 5000], prior: 12, fit: {collectives: [all]},
  about: Added by a ring's bulk protocol}
nccl_hop_us: {unit: us, range: [0.01, 2000], prior: 1.5, fit: {collectives: [all]},
  about: Each hop of a ring in the bulk protocol}
nccl_ring_ramp: {unit: share of nccl_ramp_us, range: [0.01, 10], prior: 0.35, fit: {collectives: [all]},
  about: A ring inside one domain fills sooner}
nccl_ll_hop_us: {unit: us, range: [0.01, 2000], prior: 0.8, fit: {collectives: [all]},
  about: Each hop of a ring in the low-latency protocol}
nccl_ll_gb_per_s: {unit: GB/s, range: [0.01, 10000], prior: 250, fit: {collectives: [all]},
  about: What a GPU can send in the low-latency protocol}
nccl_ll_nic_slowdown: {unit: ratio, range: [1, 20], prior: 2, fit: {collectives: [all]},
  about: The low-latency protocol crosses a NIC through host memory}
switch_reduce_efficiency: {unit: share of NCCL's rate, range: [0.01, 1], prior: 0.01,
  by_scope: {hopper: 0.75, blackwell: 0.65}, fit: {collectives: [hopper, blackwell]},
  about: All-reduce inside the NVSwitch}
switch_reduce_ramp: {unit: ratio to a ring's ramp, range: [1, 40], prior: 4, fit: {collectives: [all]},
  about: It fills one pipeline to reduce and another to broadcast; twice the time is four times the constant}
nccl_sms: {unit: SMs, range: [1, 64], prior: 16, about: SMs that an NCCL kernel holds}

# From published rates on 32 H100, in DeepEP's own measure, which is 60 GB/s on InfiniBand.
proxy_message_us: {unit: us, range: [0.01, 5], prior: 0.43,
  about: A host thread posts one token copy to EFA or Slingshot; 44 GB/s with 14 kB tokens}
proxy_trip_us: {unit: us, range: [1, 1000], prior: 64,
  about: One pass through that thread and the network; what NCCL's own proxy takes on EFA}
pinned_roce_dispatch_speed: {unit: share of the usual rate, range: [0.05, 1], prior: 0.5,
  about: A dispatch that the GPU posts to RoCE without adaptive routing; 30 GB/s}
pinned_roce_combine_speed: {unit: share of the usual rate, range: [0.05, 1], prior: 0.23,
  about: The same for a combine; 14 GB/s}

deepep_nvlink_speed: {unit: share of NCCL's rate, range: [0.1, 2], prior: 0.95, fit: {dispatch: [all]},
  about: DeepEP's payload rate on NVLink}
deepep_nic_speed: {unit: share of NCCL's rate, range: [0.05, 2], prior: 1.05, fit: {dispatch: [all]},
  about: DeepEP's payload rate on a NIC}
deepep_latency_us: {unit: us, range: [1, 500], prior: 22, fit: {dispatch: [all]},
  about: The smallest DeepEP dispatch}
deepep_nic_latency_us: {unit: us, range: [0.1, 500], prior: 10, fit: {dispatch: [all]},
  about: Added when it crosses a NIC}
deepep_combine_latency: {unit: ratio, range: [0.5, 4], prior: 1.5, fit: {dispatch: [all]},
  about: The smallest combine against the smallest dispatch}
deepep_dispatch_ramp_us: {unit: us, range: [0.01, 500], prior: 10, fit: {dispatch: [all]},
  about: As nccl_ramp_us for DeepEP's dispatch}
deepep_combine_ramp_us: {unit: us, range: [0.01, 500], prior: 20, fit: {dispatch: [all]},
  about: As nccl_ramp_us for DeepEP's combine}
deepep_dispatch_gb_per_sm_s: {unit: GB/s an SM, range: [2, 200], prior: 65, fit: {dispatch: [all]},
  about: What one SM moves in DeepEP's dispatch}
deepep_combine_gb_per_sm_s: {unit: GB/s an SM, range: [2, 200], prior: 50, fit: {dispatch: [all]},
  about: What one SM moves and sums in DeepEP's combine}
deepep_value_bytes: {unit: bytes a value, range: [0.01, 8], prior: 2, fit: {dispatch: [all]},
  about: SM work for each value whatever its precision as the bytes that an SM would move in that time}
deepep_few_peers: {unit: ratio, range: [0.01, 4], prior: 0.5, fit: {dispatch: [all]},
  about: Extra SM time for a copy with one rank in the domain; it falls with the number of ranks}
deepep_dispatch_forwarding: {unit: ratio, range: [1, 4], prior: 1.1, fit: {dispatch: [all]},
  about: Dispatch's slowdown when its SMs also forward between nodes}
deepep_combine_forwarding: {unit: ratio, range: [1, 4], prior: 1.7, fit: {dispatch: [all]},
  about: Combine's second reduction on the GPU that forwards between nodes}
deepep_peer_slowdown: {unit: ratio a peer, range: [0.001, 1], prior: 0.11, fit: {dispatch: [all]},
  about: Combine has fewer warps for each NVLink peer from the ninth to the 24th}
deepep_overlap: {unit: exponent, range: [1, 20], prior: 10, fit: {dispatch: [all]},
  about: How sharply the largest of the NIC and NVLink and SM limits takes over}

low_latency_us: {unit: us, range: [1, 200], prior: 13, fit: {dispatch: [all]},
  about: The smallest low-latency call}
low_latency_nic_us: {unit: us, range: [0.5, 200], prior: 10, fit: {dispatch: [all]},
  about: Added when it crosses a NIC}
low_latency_nvlink_speed: {unit: share of NCCL's rate, range: [0.1, 2], prior: 0.7, fit: {dispatch: [all]},
  about: The low-latency kernels' payload rate on NVLink}
low_latency_nic_speed: {unit: share of NCCL's rate, range: [0.05, 2], prior: 1, fit: {dispatch: [all]},
  about: The low-latency kernels' payload rate on a NIC}

hybridep_nvlink_speed: {unit: share of NCCL's rate, range: [0.1, 2], prior: 0.9, fit: {dispatch: [all]},
  about: HybridEP's payload rate on NVLink}
hybridep_nic_speed: {unit: share of NCCL's rate, range: [0.05, 2], prior: 0.95, fit: {dispatch: [all]},
  about: HybridEP's payload rate on a NIC}
hybridep_latency_us: {unit: us, range: [1, 1000], prior: 60, fit: {dispatch: [all]},
  about: The smallest HybridEP call}
hybridep_peer_fs: {unit: fs a value and rank, range: [0.1, 500], prior: 35, fit: {dispatch: [all]},
  about: SM time on 16 SMs for each value and each rank up to 32}
hybridep_gb_per_sm_s: {unit: GB/s an SM, range: [2, 400], prior: 65, fit: {dispatch: [all]},
  about: What one SM moves in HybridEP}
hybridep_value_bytes: {unit: bytes a value, range: [0.01, 8], prior: 0.85, fit: {dispatch: [all]},
  about: As deepep_value_bytes for HybridEP}
hybridep_overlap: {unit: exponent, range: [1, 20], prior: 1.5, fit: {dispatch: [all]},
  about: How far HybridEP's NIC and NVLink times overlap; 1 adds them}
