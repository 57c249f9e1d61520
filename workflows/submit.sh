#!/usr/bin/env bash
# Submit a sweep as a detached Ray job, which goes on when you disconnect.
#   workflows/submit.sh CONFIG DIR [fedsweep run options...]
# DIR is on the head, under its home. CONFIG is uploaded with the data and modules that it needs.
# Needs the dashboard: `ray dashboard cluster.yaml`, or set RAY_API_SERVER_ADDRESS.
set -euo pipefail
[ $# -ge 2 ] || { sed -n '2,5s/^# //p' "$0" >&2; exit 2; }
config=$1 out=$2
shift 2

upload=$(mktemp -d)
trap 'rm -rf "$upload"' EXIT
packed=$(python "$(dirname "$0")/pack.py" "$config" "$upload" "$@")
# Ray deletes a job's upload, which is its working folder, as soon as training ends. So the job
# leaves that folder, and the sweep keeps a copy for reruns.
job='upload=$PWD && cd && mkdir -p "$1/inputs" && cp -R "$upload/." "$1/inputs" &&'
job+=' exec fedsweep run "$1/inputs/$2" --out "$1" --address auto "${@:3}"'
RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1 ray job submit --no-wait \
  --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" \
  --working-dir "$upload" -- bash -c "$job" submit "$out" "$packed" "$@"
