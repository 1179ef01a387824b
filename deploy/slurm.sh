#!/usr/bin/env bash
# Runs one file on all the nodes of a Slurm job. Before `--` are the options of `promptmill run`, and
# after it those of the engines:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=4:00:00 deploy/slurm.sh \
#       prompts.jsonl -o answers.jsonl --chat --max-tokens 500 -- --model Qwen/Qwen3-8B --tp 2
#
# For a model that needs several nodes, add --nnodes to the engine's options. Each run of that many nodes
# then makes one worker:
#
#   sbatch --nodes=4 --gpus-per-node=8 deploy/slurm.sh prompts.jsonl -o answers.jsonl -- --model MODEL --tp 16 --nnodes 2
#
# Submit it from a folder that every node sees, with `promptmill` on the PATH.
#
#SBATCH --job-name=promptmill
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

say() { echo "promptmill: $*" >&2; }

run_options=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    run_options+=("$1")
    shift
done
if [ $# -lt 2 ] || [ -z "${SLURM_JOB_ID-}" ]; then
    say "usage: sbatch [SLURM OPTIONS] slurm.sh INPUT -o OUTPUT [RUN OPTIONS] -- --model MODEL [ENGINE OPTIONS]"
    exit 2
fi
engine_options=("${@:2}")

nnodes=1
while [ $# -gt 0 ]; do
    case $1 in
    --nnodes) nnodes=${2-} ;;
    --nnodes=*) nnodes=${1#*=} ;;
    esac
    shift
done
if ! [[ $nnodes =~ ^[1-9][0-9]*$ ]] || ((SLURM_JOB_NUM_NODES % nnodes)); then
    say "--nnodes must divide the job's $SLURM_JOB_NUM_NODES nodes, and it is '$nnodes'"
    exit 2
fi

# This runs on each node. The first node of each worker leaves its name in the job's folder for the others.
start_node() {
    local folder=$1 nnodes=$2 rank master
    shift 2
    if [ "$nnodes" -gt 1 ]; then
        rank=$((SLURM_PROCID % nnodes))
        master=$folder/master-$((SLURM_PROCID / nnodes))
        [ $rank != 0 ] || hostname >"$master"
        until [ -s "$master" ]; do sleep 0.2; done
        set -- --node-rank $rank --master-addr "$(cat "$master")" "$@"
    fi
    exec promptmill worker --broker "file:$folder/address" --key "$folder/worker.key" "$@"
}

# The keys and the broker's address last only as long as this allocation.
folder=$PWD/promptmill-$SLURM_JOB_ID
rm -rf "$folder"
trap 'rm -rf "$folder"' EXIT
promptmill keys "$folder" >/dev/null

# One task of an array has the array's own id, and to scancel and scontrol that id names every task.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

stopped_by=
trap 'stopped_by=${stopped_by:-time_limit}' USR1
trap 'stopped_by=slurm' TERM  # cancelled, pre-empted or requeued; every process of the job gets this

is_running() { kill -0 "$1" 2>/dev/null; }
wait_for() { while is_running "$1"; do sleep 0.2 || true; done; }

# It gets the engine's options too, so that it can refuse to resume with another model.
promptmill run "${run_options[@]}" "${engine_options[@]}" --workers 0 \
    --bind "tcp://0.0.0.0:${PROMPTMILL_PORT:-*}" --address-file "$folder/address" --key "$folder/broker.key" &
run=$!

# No model is loaded for a command that is refused.
while is_running $run && [ ! -e "$folder/address" ] && [ -z "$stopped_by" ]; do sleep 0.2 || true; done

if is_running $run && [ -z "$stopped_by" ]; then
    say "try $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST, with the broker at $(cat "$folder/address")"
    # A node whose workers cannot start leaves the others running.
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=0 --wait=0 \
        ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} --export=ALL --label \
        bash -c "$(declare -f start_node); start_node \"\$@\"" node "$folder" "$nnodes" "${engine_options[@]}" &
    workers=$!
    while is_running $run && is_running $workers && [ -z "$stopped_by" ]; do sleep 0.2 || true; done
    if is_running $run && [ -z "$stopped_by" ]; then
        stopped_by=workers
    fi

    # The workers go first, since they need the broker to store their last rows. A signal to srun
    # itself would kill them. scancel is repeated because it misses a step that is still starting.
    while is_running $workers; do
        [ "$stopped_by" = slurm ] || scancel --signal=TERM "$job" 2>/dev/null || true
        for _ in {1..25}; do is_running $workers && sleep 0.2 || break; done
    done
fi

kill -TERM $run 2>/dev/null || true
wait_for $run
status=0
wait $run || status=$?

if [ $status = 143 ] && [ "$stopped_by" = workers ]; then
    say "every node's workers have stopped. Their reasons are above, and the same command resumes the run."
    status=1
elif [ $status = 143 ] && [ "$stopped_by" = time_limit ]; then
    # Without a bound, a limit that is too short to load the model would requeue the job for ever.
    if [ "${SLURM_RESTART_COUNT:-0}" -lt "${PROMPTMILL_MAX_REQUEUES:-20}" ]; then
        say "the time limit is near, so the job goes back into the queue."
        scontrol requeue "$job"
    else
        say "the time limit is near, and the job has had all its requeues. The same command resumes the run."
    fi
fi
exit $status
