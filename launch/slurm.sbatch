#!/usr/bin/env bash
#SBATCH --job-name=prime-megatron
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
#
# A run on any number of nodes, requeued until it has finished. `prime-megatron submit` fills this file in. By hand:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 launch/slurm.sbatch RUN_DIR train CONFIG [key=value ...]
#
# GPUS_PER_NODE      ranks on each node (--gpus-per-node, or the node's GPUs)
# PYTHON             the interpreter that has prime-megatron (python3)
# CONTAINER          the image to run in (none)
# CONTAINER_RUNTIME  pyxis (the default) or apptainer
# CONTAINER_MOUNTS   SOURCE:TARGET,... besides RUN_DIR and the working directory
# MAX_RETRIES        requeues in a row without a new checkpoint or new labels (2)
# MASTER_PORT        a free port on the first node (derived from the job's id)
set -uo pipefail

say() { echo "[job $SLURM_JOB_ID, $(date '+%F %T')] $*"; }

if (($# < 2)); then
    say "usage: sbatch [options] slurm.sbatch RUN_DIR COMMAND CONFIG [key=value ...]"
    exit 2
fi
mkdir -p -- "$1/slurm" && run_dir=$(realpath --no-symlinks -- "$1") || exit 2
shift
[[ $1 == doctor ]] || set -- "$@" "run.dir=$run_dir"

# One task on each node, which is torchrun. A failure on any node ends them all.
srun=(srun --ntasks-per-node=1 --kill-on-bad-exit=1 --cpu-bind=none --export=ALL)
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || srun+=("--cpus-per-task=$SLURM_CPUS_PER_TASK") # srun does not inherit it
if [[ ${CONTAINER:-} ]]; then
    mounts=$PWD:$PWD,$run_dir:$run_dir${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
    case ${CONTAINER_RUNTIME:-pyxis} in
    pyxis) srun+=("--container-image=$CONTAINER" "--container-mounts=$mounts" "--container-workdir=$PWD") ;;
    apptainer) srun+=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$CONTAINER") ;;
    *) say "CONTAINER_RUNTIME is $CONTAINER_RUNTIME, not pyxis or apptainer" && exit 2 ;;
    esac
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
# Below the kernel's range for outgoing connections, and new after a requeue.
port=${MASTER_PORT:-$((20000 + (SLURM_JOB_ID * 8 + ${SLURM_RESTART_COUNT:-0}) % 10000))}
ranks=${GPUS_PER_NODE:-${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}} # 8, or h100:8
torchrun=("${PYTHON:-python3}" -m prime_megatron.cli.torchrun --nnodes "$SLURM_JOB_NUM_NODES")
torchrun+=(--nproc-per-node "${ranks##*:}" --master-addr "$address" --master-port "$port")
# After SIGTERM the ranks save a checkpoint, which can take longer than the 30 s that torchrun gives them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900} PYTHONUNBUFFERED=1

# torchrun exits 1 whatever went wrong. The rank that fails first writes its exit status into this file.
export PRIME_MEGATRON_FAILURE_FILE=$run_dir/slurm/$SLURM_JOB_ID.failure
rm -f "$PRIME_MEGATRON_FAILURE_FILE"

# The file that tells a finished run from a stopped one. The other commands do not stop before their end.
job_command=$1
case $job_command in
train | train-prm | sft) finished_file=$run_dir/FINISHED ;;
label) finished_file=$run_dir/label/FINISHED ;;
*) finished_file= ;;
esac

saved_so_far() {
    if [[ $job_command == label ]]; then
        grep -s '"position": [1-9]' "$run_dir/label/progress.json"
    else
        find "$run_dir/checkpoints" -maxdepth 1 -name 'step_*' 2>/dev/null | sort -V | tail -n 1
    fi
}
saved_before=$(saved_so_far)

# USR1 would kill torchrun, so only this shell gets the time-limit warning, and tells the ranks through a file.
warned=false
on_warning() {
    say "the time limit is near: asking the run to save and stop"
    warned=true
}
trap on_warning USR1
trap : TERM # SLURM sends it to the ranks too; this shell waits while they save

say "starting on $SLURM_JOB_NODELIST (requeues so far: ${SLURM_RESTART_COUNT:-0})"
arguments=("${@//\$/\$\$}") # torchrun expands $$ and ${local_rank}
# shellcheck disable=SC2016 # expanded on each node
"${srun[@]}" bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' node "${torchrun[@]}" -m prime_megatron "${arguments[@]}" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    # Again and again, because ranks that are only starting take an older file for a leftover.
    [[ $warned == false ]] || touch "$run_dir/STOP"
    sleep 1
done
wait "$step"
status=$?
trap '' USR1
rm -f "$run_dir/STOP"

if ((status == 0)) && [[ $warned == false || -z $finished_file || -e $finished_file ]]; then
    say "done"
    exit 0
fi

if ((status == 2)) || [[ $(head -n 1 "$PRIME_MEGATRON_FAILURE_FILE" 2>/dev/null) == 2 ]]; then
    say "not requeued: the error above is in the command, the config or the data, and would come again"
    exit 2
fi
if [[ $1 == doctor ]]; then
    say "doctor has found a fault"
    exit "$status"
fi

# A cancelled job must stay cancelled, and SLURM requeues a preempted one itself.
state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format '%T %r')
if [[ $state != RUNNING* && $state != *TimeLimit ]]; then
    say "ended by SLURM ($state)"
    exit "$status"
fi

retries_file=$run_dir/slurm/$SLURM_JOB_ID.retries
retries=0
[[ $(saved_so_far) != "$saved_before" ]] || retries=$(($(cat "$retries_file" 2>/dev/null) + 1))
if ((retries > ${MAX_RETRIES:-2})); then
    say "giving up: $retries attempts in a row saved nothing new; the last had exit status $status"
    exit $((status ? status : 1))
fi
echo "$retries" >"$retries_file"
say "requeueing after exit status $status"
scontrol requeue "$SLURM_JOB_ID"
