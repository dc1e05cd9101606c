# NVIDIA HGX A800: an A100 with NVLink cut to 200 GB/s.
version: 1
base: a100

nvlink_gb_per_s: 200      # one GPU, each direction
