"""What it runs on: GPUs, the cluster's graph, routes through it, and the constants that calibration fits."""
