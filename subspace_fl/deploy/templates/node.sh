#!/usr/bin/env bash
# Usage: start.sh DATA [KEY=VALUE...], such as: start.sh rows.csv device=cuda:1 quantize=true
set -eu
here=$(cd "$(dirname "$0")" && pwd)
[ $# -ge 1 ] || { sed -n 's/^# Usage/Usage/p' "$0" >&2; exit 2; }
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1
export FLWR_HOME="$here/flwr-home"
data=$1
shift
# Checks the keys now, and writes them in the form that Flower wants.
python3 -m subspace_fl.node "name={{ name }}" "data=$data" "$@" > "$here/node-config.toml"

# After a crash the SuperLink turns the node away for about a minute, so keep trying for two.
trap 'kill -- -$! 2> /dev/null' EXIT
for attempt in $(seq 12); do
    [ "$attempt" = 1 ] || { echo "Trying again in 10 s." >&2; sleep 10; }
    set -m  # gives it a process group, which can be ended as a whole
    flower-supernode --superlink {{ host }}:{{ port }} --root-certificates "$here/ca.crt" \
        --auth-supernode-private-key "$here/node.key" --node-config "$here/node-config.toml" \
        --host 127.0.0.1 --port "${NODE_PORT:-9094}" < /dev/null &
    set +m
    wait $! && exit
    kill -- -$! 2> /dev/null || true  # a failed start leaves a helper behind
done
exit 1
