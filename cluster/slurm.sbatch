#!/usr/bin/env bash
# Run a job that calls Client(), with a worker for each GPU. Submit it from the repository's root:
#
#   DISTRAG_SHARED=/data sbatch --nodes=2 --gpus-per-node=4 cluster/slurm.sbatch [COMMAND...]
#
# The default is the smoke job. The scheduler and the command run on the first node.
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
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none cluster/run.sh worker &

workers=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1}))
(($#)) || set -- python cluster/smoke.py "$DISTRAG_SHARED" --workers "$workers"
cluster/run.sh "$@"
