#!/usr/bin/env bash
# Run a job that calls dr.local_cluster(), which starts a worker for each GPU of this machine.
#
#   DISTRAG_SHARED=/data cluster/one-machine.sh [COMMAND...]     the default is the smoke job
#
# The cluster is on loopback, which the machine's other users can reach. TLS keeps them out.
set -euo pipefail
: "${DISTRAG_SHARED:?set it to a folder for scratch files}"
here=$(dirname "$0")
unset DASK_SCHEDULER_ADDRESS DISTRAG_WORKERS # which are about another cluster

DISTRAG_TLS=$(mktemp -d)
export DISTRAG_TLS
trap 'rm -r "$DISTRAG_TLS"' EXIT
"$here/certificate.sh" "$DISTRAG_TLS"

(($#)) || set -- python "$here/smoke.py" "$DISTRAG_SHARED"
"$here/run.sh" "$@"
