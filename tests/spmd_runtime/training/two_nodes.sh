#!/bin/sh
# Runs torchrun on two nodes, which are network namespaces joined by a virtual cable. Start it in a new namespace:
#   unshare --map-root-user --net sh two_nodes.sh LOG_FOLDER PYTHON TORCHRUN_ARGUMENTS...
set -e
logs=$1 python=$2
shift 2
export GLOO_SOCKET_IFNAME=cable
torchrun="-m torch.distributed.run --nnodes 2 --master-addr 10.0.0.1 --master-port 29500"

mkfifo "$logs/unshared" "$logs/plugged"
unshare --net sh -ec '
    echo > "$0/unshared" && read done < "$0/plugged"
    ip link set far name cable && ip address add 10.0.0.2/24 dev cable && ip link set cable up && ip link set lo up
    exec "$@"
' "$logs" "$python" $torchrun --node-rank 1 "$@" > "$logs/node-1.log" 2>&1 &
second=$!
read done < "$logs/unshared"
ip link add cable type veth peer name far netns $second
ip address add 10.0.0.1/24 dev cable && ip link set cable up && ip link set lo up
echo > "$logs/plugged"

set +e
"$python" $torchrun --node-rank 0 "$@" > "$logs/node-0.log" 2>&1
echo $?
wait $second
echo $?
