#!/usr/bin/env bash
# Run a job that calls Client(), with a worker for each GPU. Submit it from the repository's root:
#
#   DISTRAG_SHARED=/data sbatch --nodes=2 --gpus-per-node=4 cluster/slurm.sbatch [COMMAND...]
#
# The default is the smoke job. The scheduler and the command run on the first node, and the
# command starts once every worker has joined.
#
#SBATCH --job-name=distrag
#SBATCH --time=1:00:00
#SBATCH --ntasks-per-node=1
# Whole nodes, so that no other user's job shares the dashboard's loopback.
#SBATCH --exclusive
#SBATCH --mem=0
# The job outlives a failed node.
#SBATCH --no-kill
set -euo pipefail
: "${DISTRAG_SHARED:?set it to a folder that every node sees at the same path}"
unset DISTRAG_WORKERS # this script counts them itself

# Not every site's Slurm ends what a script leaves running.
finish() {
    set +e
    rm -rf "$DISTRAG_TLS"
    scancel --signal=TERM "$SLURM_JOB_ID" # the workers first, or each logs a lost scheduler
    sleep 2
    jobs -pr | xargs -r kill
}

# Each job has its own key, in a folder that only its owner can open.
DISTRAG_TLS=$(mktemp -d "$DISTRAG_SHARED/job-$SLURM_JOB_ID-XXXXXX")
export DISTRAG_TLS
trap finish EXIT
cluster/certificate.sh "$DISTRAG_TLS"

file=$DISTRAG_TLS/scheduler.json
cluster/run.sh scheduler --port 0 --scheduler-file "$file" &
until [[ -s $file ]]; do
    kill -0 $! # fails if the scheduler did
    sleep 1
done
DASK_SCHEDULER_ADDRESS=$(grep -om1 'tls://[^"]*' "$file")
export DASK_SCHEDULER_ADDRESS

# Whatever the site's defaults, one node's exit must not end the other nodes' workers.
on_each_node=(srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none)

# This script sees all the GPUs of its node, but a step gets only those that were asked for, and
# nodes may differ. So the workers are counted by a step like the one that starts them.
workers=$("${on_each_node[@]}" cluster/run.sh count-workers | awk '{ n += $1 } END { print n }')
echo "distrag: starting $workers worker(s) on $SLURM_JOB_NUM_NODES node(s)" >&2

# srun lasts as long as any node's workers do, so a node whose workers end says so in a file.
ended=$DISTRAG_TLS/ended
{
    # shellcheck disable=SC2016 # the node's shell expands it
    "${on_each_node[@]}" bash -c 'cluster/run.sh worker; touch "$0"' "$ended" || true
    touch "$ended" 2>/dev/null
} &

cluster/run.sh python cluster/wait_for_workers.py "$workers" &
waiting=$!
while kill -0 "$waiting" 2>/dev/null; do
    if [[ -e $ended ]]; then
        echo "distrag: the job was not started, since a node's workers failed. See above." >&2
        kill "$waiting"
        exit 1
    fi
    sleep 1
done
wait "$waiting"

(($#)) || set -- python cluster/smoke.py "$DISTRAG_SHARED"
cluster/run.sh "$@"
