#!/usr/bin/env bash
# Starts this node's ranks. Run the same command on every node, each with its own NODE_RANK:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun.sh train CONFIG [key=value ...]
#
# NNODES         nodes in the run (1)
# NODE_RANK      this node's number, from 0
# MASTER_ADDR    the address of node 0, and MASTER_PORT a free port there (29500)
# GPUS_PER_NODE  ranks on this node (one for each GPU, or 1 without any)
# PYTHON         the interpreter that has prime-megatron (python3)
set -euo pipefail

usage_error() {
    echo "$1" >&2
    exit 2
}

(($#)) || usage_error "usage: $0 COMMAND CONFIG [key=value ...]"
python=${PYTHON:-python3}
ranks=${GPUS_PER_NODE:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 1)')}
if [[ ${NNODES:-1} == 1 ]]; then
    rendezvous=(--standalone --local-addr 127.0.0.1)
else
    [[ ${NODE_RANK:-} && ${MASTER_ADDR:-} ]] || usage_error "NNODES=$NNODES needs NODE_RANK and MASTER_ADDR"
    rendezvous=(--nnodes "$NNODES" --node-rank "$NODE_RANK")
    rendezvous+=(--master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}")
fi

# After SIGTERM the ranks save a checkpoint, which can take longer than the 30 s that torchrun gives them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}
set -- "${@//\$/\$\$}" # torchrun expands $$ and ${local_rank}
exec "$python" -m prime_megatron.cli.torchrun "${rendezvous[@]}" --nproc-per-node "$ranks" -m prime_megatron "$@"
