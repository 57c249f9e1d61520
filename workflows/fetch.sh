#!/usr/bin/env bash
# Copy a sweep's record and report from the head, and check the copy. Safe while the sweep runs.
#   workflows/fetch.sh [--finished] DIR LOCAL_DIR [CLUSTER_YAML]
# With --finished, it also fails unless the copy holds every run.
set -euo pipefail
finished=
[ "${1:-}" != --finished ] || { finished=$1; shift; }
[ $# -ge 2 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }

mkdir -p "$2"
# A running sweep replaces files while they are copied, which rsync reports as a failure.
for _ in 1 2 3 4; do
  status=1
  if ray rsync-down "${3:-cluster.yaml}" "${1%/}/" "${2%/}/"; then
    python "$(dirname "$0")/check_copy.py" "$2" $finished && status=0 || status=$?
  fi
  [ $status = 1 ] || exit $status
done
echo "The copy in $2 is NOT whole. Do not take the cluster down." >&2
exit 1
