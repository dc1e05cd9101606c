#!/usr/bin/env bash
# Measures on every node of a Slurm job. Arguments go to `moesim measure`. Submit from where moesim is installed:
#   sbatch --nodes=4 --gpus-per-node=8 validation/slurm.sbatch -o measured
#SBATCH --job-name=moesim-measure
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=01:00:00
set -euo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Slurm runs a copy of this file, so it cannot call its neighbour torchrun.sh.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" bash -c \
  'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${GPUS_PER_NODE:-gpu}" \
  --master-addr="${nodes%%$'\n'*}" --master-port="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
  -m moesim measure "$@"
