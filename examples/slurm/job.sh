#!/bin/bash
# One server and two workers on each node. The job saves and requeues itself when it is preempted or runs out of time.
#SBATCH --nodes=4 --ntasks-per-node=2 --requeue --signal=B:USR1@600
export PARAMHUB_ADDRESS="$(hostname):7400" PARAMHUB_TOKEN="$(openssl rand -hex 24)"

paramhub serve --listen 0.0.0.0:7400 --servers "$SLURM_JOB_NUM_NODES" --replicas 2 --workers "$SLURM_NTASKS" \
    --checkpoints saved &
first=$!
stop() { kill "$first"; wait "$first"; }  # returns once the last checkpoint is written
trap 'stop && scontrol requeue "$SLURM_JOB_ID"; exit' USR1
until paramhub status > /dev/null 2>&1; do kill -0 "$first" || exit 1; sleep 1; done

others=$((SLURM_JOB_NUM_NODES - 1))
srun --overlap --nodes "$others" --ntasks "$others" --ntasks-per-node 1 --exclude "$SLURMD_NODENAME" \
    paramhub serve --join "$PARAMHUB_ADDRESS" &
srun --overlap sh -c 'RANK=$SLURM_PROCID exec python worker.py' &
wait $!  # The shell runs a trap during `wait`, but not during a command in the foreground.
workers=$?
stop && exit "$workers"
