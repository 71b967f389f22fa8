#!/usr/bin/env bash
# `flwr`, connected to this federation. In the app's folder: /path/to/flwr.sh run . --stream
set -eu
here=$(cd "$(dirname "$0")" && pwd)
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1
export no_proxy="${no_proxy:-${NO_PROXY:-}},127.0.0.1,localhost"  # its parts talk over loopback
export FLWR_HOME="$here/flwr-home"
mkdir -p "$FLWR_HOME"
# Flower wants the certificate's absolute path, so the entry is written where the folder now stands.
escaped=${here//\\/\\\\}
cat > "$FLWR_HOME/config.$$" <<END
[superlink]
default = "federation"

[superlink.federation]
address = "127.0.0.1:{{ control_port }}"
root-certificates = "${escaped//\"/\\\"}/ca.crt"
END
mv "$FLWR_HOME/config.$$" "$FLWR_HOME/config.toml"
exec flwr "$@"
