# NVIDIA DGX A100 with eight A100 SXM 40 GB. Only the memory differs from a100.
version: 1
base: a100

memory_gib: 39.4          # usable, a little under the data sheet's figure
hbm_tb_per_s: 1.555
