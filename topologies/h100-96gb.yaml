# Meta's H100 (arXiv:2410.06511): more but slower memory, and a power cap.
version: 1
base: h100

memory_gib: 95.0          # usable, a little under the data sheet's figure
hbm_tb_per_s: 2.4
power_limit_w: 500
