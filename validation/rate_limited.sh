#!/usr/bin/env bash
# Predicts skewed all-to-alls from even ones on four "nodes": network namespaces whose links `tc tbf` limits.
# Needs Linux, root and iproute2. It touches no interface of the host, and removes its namespaces when it ends.
#   validation/rate_limited.sh FOLDER [RATE]
set -euo pipefail

folder=${1:?give the folder to write}
rate=${2:-25mbit} # low enough that the links, and not the CPU, are the limit
switch=moesim-$$-switch
namespaces=() launchers=()

clean_up() {
  kill "${launchers[@]}" 2>/dev/null || true
  wait
  for namespace in "${namespaces[@]}"; do ip netns delete "$namespace"; done
}
trap clean_up EXIT

add_namespace() {
  ip netns add "$1"
  namespaces+=("$1")
  ip -n "$1" link set lo up
}

# The queue holds a whole message, so that the links lose nothing, as a training fabric's do not.
limit() { tc -n "$1" qdisc add dev "$2" root tbf rate "$rate" burst 8kb limit 32mb; }

add_namespace "$switch"
ip -n "$switch" link add fabric up type bridge
for node in 0 1 2 3; do
  namespace=moesim-$$-node$node
  add_namespace "$namespace"
  ip -n "$switch" link add "port$node" type veth peer name nic netns "$namespace"
  ip -n "$switch" link set "port$node" master fabric up
  ip -n "$namespace" address add "10.77.0.$((node + 1))/24" dev nic
  ip -n "$namespace" link set nic up
  # Wide-open TCP windows, so that tbf alone sets the rate. With the host's own congestion control it also depends on
  # how long acknowledgements queue behind the data going the other way.
  ip -n "$namespace" route replace 10.77.0.0/24 dev nic congctl reno initcwnd 1000 initrwnd 1000
  limit "$namespace" nic
  limit "$switch" "port$node"
done

# Takes a name, and the program that torchrun starts.
experiment() {
  local tables=$folder/$1
  shift
  for node in 0 1 2 3; do
    GLOO_SOCKET_IFNAME=nic OMP_NUM_THREADS=1 ip netns exec "moesim-$$-node$node" \
      torchrun --nnodes=4 --node-rank=$node --master-addr=10.77.0.1 "$@" \
      measure -o "$tables" --device cpu --only alltoall,skewed_alltoall &
    launchers+=($!)
  done
  for launcher in "${launchers[@]}"; do wait "$launcher"; done
  launchers=()
  moesim calibrate "$tables/collectives.csv" -o "$tables/calibrated.yaml"
  moesim validate "$tables/skewed_alltoall.csv" --topology "$tables/calibrated.yaml"
}

experiment duplex "$(dirname "$0")/duplex_gloo.py"
experiment stock -m moesim
