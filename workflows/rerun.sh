#!/usr/bin/env bash
# Run a sweep's failed and missing shards again, as a detached Ray job.
#   workflows/rerun.sh DIR [--shard ID]
set -euo pipefail
[ $# -ge 1 ] || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }

ray job submit --no-wait --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" -- \
  bash -c 'cd && exec fedsweep rerun "$@" --address auto' rerun "$@"
