#!/bin/bash
# Trains on four nodes with eight GPUs each. Arguments go to `spola train`; --out must be visible to every node:
#
#     sbatch examples/train.sbatch --model Qwen/Qwen3-30B-A3B --data corpus/ --out runs/qwen --global-batch 256
#
# Ten minutes before its time is up, the job saves and queues itself again. Submit it anew, also with another --nodes,
# and it goes on from the last checkpoint.
#SBATCH --job-name=spola
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

ranks=${RANKS_PER_NODE:-8}
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Tokens stay within a node, and every rank holds only its shard of the weights and the optimizer.
# torchrun is optional: with a task for each GPU, `srun spola train ...` or `srun python script.py` is enough.
# Left to itself, it would kill the ranks 30 s after a signal, in the middle of their save.
srun --kill-on-bad-exit torchrun --nnodes "${#hosts[@]}" --nproc-per-node "$ranks" --shutdown-timeout 570 \
    --rdzv-backend c10d --rdzv-endpoint "${hosts[0]}:${MASTER_PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" \
    -m spola train --expert-parallel "$ranks" --sharding $((ranks * ${#hosts[@]})) --recompute --dtype bfloat16 "$@" &

save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # This reaches srun's tasks, and not this script.
    wait $! || scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1
wait $!
