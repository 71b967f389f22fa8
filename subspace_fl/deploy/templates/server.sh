#!/usr/bin/env bash
# Starts the SuperLink and its proxy, and lets in the sites on the roster. Ctrl-C stops both.
set -eu
cd "$(dirname "$0")"
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1
export no_proxy="${no_proxy:-${NO_PROXY:-}},127.0.0.1,localhost"  # its parts talk over loopback
export FLWR_HOME="$PWD/flwr-home" PATH="$PATH:/usr/sbin"
command -v nginx > /dev/null ||
    { echo "nginx is not installed (apt install nginx-light)." >&2; exit 1; }
trap 'kill $(jobs -p) 2> /dev/null; wait' EXIT

flower-superlink --host 127.0.0.1 --port {{ control_port }} --database state.db \
    --ssl-ca-certfile ca.crt --ssl-certfile server.pem --ssl-keyfile server.key \
    --enable-supernode-auth --disable-runtime-dependency-installation &
until (: < /dev/tcp/127.0.0.1/{{ control_port }}) 2> /dev/null; do kill -0 $!; sleep 0.2; done

subspace-fl admit .
nginx -p "$PWD" -c nginx.conf -e stderr &
echo "Nodes can connect to {{ host }}:{{ port }}."
while [ "$(jobs -pr | wc -l)" -eq 2 ]; do sleep 1; done
exit 1
