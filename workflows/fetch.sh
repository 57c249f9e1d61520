#!/usr/bin/env bash
# Copy a sweep's record and report from the head. Safe while it runs.
#   workflows/fetch.sh DIR LOCAL_DIR [CLUSTER_YAML]
set -euo pipefail
[ $# -ge 2 ] || { sed -n '2,3s/^# //p' "$0" >&2; exit 2; }

ray rsync-down "${3:-cluster.yaml}" "${1%/}/" "${2%/}/"
fedsweep status "$2"
