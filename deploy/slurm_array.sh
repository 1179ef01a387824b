#!/usr/bin/env bash
# Runs a folder of files as a Slurm array, in which each task takes its share of them. All the words go to
# `promptmill run`:
#
#   sbatch --array=0-63 --gpus=1 --time=4:00:00 deploy/slurm_array.sh \
#       s3://corpus/raw/ -o s3://corpus/rewritten/ --model Qwen/Qwen3-8B --template "Rewrite: {text}" --chat
#
# The tasks share only the input and the output. Submit it again, with any number of tasks, to finish what is left.
#
#SBATCH --job-name=promptmill
#SBATCH --nodes=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

tasks=${SLURM_ARRAY_TASK_COUNT:-0}
if [ "$tasks" = 0 ] || [ $((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1)) != "$tasks" ]; then
    echo "promptmill: give sbatch an array with no gaps, such as --array=0-63" >&2
    exit 2
fi
exec promptmill run --shard-files "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$tasks" "$@"
