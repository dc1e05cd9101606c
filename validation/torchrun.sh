#!/usr/bin/env bash
# Measures with one process on each GPU. Arguments go to `moesim measure`.
#   One node:            validation/torchrun.sh -o measured --quick
#   On each of 4 nodes:  NODES=4 NODE_RANK=0..3 MASTER_ADDR=first-node validation/torchrun.sh -o measured
set -euo pipefail

if [[ ${NODES:-1} == 1 ]]; then
  meeting=(--standalone --local-addr=127.0.0.1)
else
  meeting=(--nnodes="$NODES" --node-rank="${NODE_RANK:?give this node its number, from 0}"
    --master-addr="${MASTER_ADDR:?give the name of node 0}" --master-port="${MASTER_PORT:-29500}")
fi
exec torchrun "${meeting[@]}" --nproc-per-node="${GPUS_PER_NODE:-gpu}" -m moesim measure "$@"
