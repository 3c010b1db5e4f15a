#!/usr/bin/env bash
# sbatch deploy/slurm.sh JOB.toml [more options of `landscape run`]
# A requeued or resubmitted job resumes its store.
#SBATCH --job-name=landscape
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=192G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@60
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the first node, which is also the head.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(hostname --ip-address | awk '{print $1}')
port=$((20000 + SLURM_JOB_ID % 10000))

# Slurm ends each step with the job. `ray stop` would also end other jobs' processes.
start_ray() {
  local node=$1
  shift
  srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "$@" &
}

start_ray "${nodes[0]}" --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false
for _ in $(seq 60); do
  ray status --address="$head_ip:$port" >/dev/null 2>&1 && break
  sleep 2
done
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$head_ip:$port"
done

# With exec, the driver itself gets the signal before the time limit, and saves.
exec landscape run "$@" --address "$head_ip:$port" --set execution.gpus_per_worker=1
