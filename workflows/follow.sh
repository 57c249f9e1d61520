#!/usr/bin/env bash
# Follow a job's progress. Ctrl-C stops the following, not the job.
#   workflows/follow.sh JOB_ID
# Without an id, it lists the jobs.
set -euo pipefail
address=${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}

[ $# -ge 1 ] || exec ray job list --address "$address"
exec ray job logs --follow --address "$address" "$1"
