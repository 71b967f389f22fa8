"""A federation's kit: a folder for the server and one for each node, each with a start script."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from subspace_fl.deploy import keys
from subspace_fl.errors import UserError
from subspace_fl.node import NAME

QUIET = "export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1"

NGINX = """\
# The SuperLink takes runs from anyone who reaches it, so it listens on loopback only.
# This passes on the nodes' routes, which need a node's key, and nothing else.
daemon off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    upstream superlink {{
        server 127.0.0.1:{control_port};
        keepalive 32;
        keepalive_timeout 2s;
    }}
    server {{
        listen {listen};
        ssl_certificate server.pem;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        client_max_body_size 2g;
        location /v1/fleet/ {{
            # With a path here, nginx forwards the path that it matched, after resolving any "..".
            proxy_pass https://superlink/v1/fleet/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
            proxy_read_timeout 10m;
        }}
        location / {{ return 403; }}
    }}
}}
"""

FLWR = """\
#!/usr/bin/env bash
# `flwr`, connected to this federation. In the app's folder: /path/to/flwr.sh run . --stream
set -eu
here=$(cd "$(dirname "$0")" && pwd)
{quiet}
export FLWR_HOME="$here/flwr-home"
mkdir -p "$FLWR_HOME"
# Flower wants the certificate's absolute path, so the entry is written where the folder now stands.
escaped=${{here//\\\\/\\\\\\\\}}
cat > "$FLWR_HOME/config.$$" <<END
[superlink]
default = "federation"

[superlink.federation]
address = "127.0.0.1:{control_port}"
root-certificates = "${{escaped//\\"/\\\\\\"}}/ca.crt"
END
mv "$FLWR_HOME/config.$$" "$FLWR_HOME/config.toml"
exec flwr "$@"
"""

SERVER = """\
#!/usr/bin/env bash
# Starts the SuperLink and its proxy, and admits the keys in nodes/. Ctrl-C stops both.
set -eu
cd "$(dirname "$0")"
{quiet}
export FLWR_HOME="$PWD/flwr-home" PATH="$PATH:/usr/sbin"
command -v nginx > /dev/null ||
    {{ echo "nginx is not installed (apt install nginx-light)." >&2; exit 1; }}
trap 'kill $(jobs -p) 2> /dev/null; wait' EXIT

flower-superlink --host 127.0.0.1 --port {control_port} --database state.db \\
    --ssl-ca-certfile ca.crt --ssl-certfile server.pem --ssl-keyfile server.key \\
    --enable-supernode-auth --disable-runtime-dependency-installation &
until (: < /dev/tcp/127.0.0.1/{control_port}) 2> /dev/null; do kill -0 $!; sleep 0.2; done

[ -e registered.txt ] || : > registered.txt
for key in nodes/*.pub; do
    grep -qxF "$key" registered.txt && continue
    ./flwr.sh supernode register "$key" --format json | grep '"success": true' > /dev/null ||
        {{ echo "Could not register $key." >&2; exit 1; }}
    echo "$key" >> registered.txt
done

nginx -p "$PWD" -c nginx.conf -e stderr &
echo "Nodes can connect to {host}:{port}."
while [ "$(jobs -pr | wc -l)" -eq 2 ]; do sleep 1; done
exit 1
"""

NODE = """\
#!/usr/bin/env bash
# Usage: start.sh DATA [KEY=VALUE...], such as: start.sh rows.csv device=cuda:1 quantize=true
set -eu
here=$(cd "$(dirname "$0")" && pwd)
[ $# -ge 1 ] || {{ sed -n 's/^# Usage/Usage/p' "$0" >&2; exit 2; }}
{quiet}
export FLWR_HOME="$here/flwr-home"
data=$1
shift
# Checks the keys now, and writes them in the form that Flower wants.
python3 -m subspace_fl.node "name={name}" "data=$data" "$@" > "$here/node-config.toml"

# After a crash the SuperLink turns the node away for about a minute, so keep trying for two.
trap 'kill -- -$! 2> /dev/null' EXIT
for attempt in $(seq 12); do
    [ "$attempt" = 1 ] || {{ echo "Trying again in 10 s." >&2; sleep 10; }}
    set -m  # gives it a process group, which can be ended as a whole
    flower-supernode --superlink {host}:{port} --root-certificates "$here/ca.crt" \\
        --auth-supernode-private-key "$here/node.key" --node-config "$here/node-config.toml" \\
        --host 127.0.0.1 --port "${{NODE_PORT:-9094}}" < /dev/null &
    set +m
    wait $! && exit
    kill -- -$! 2> /dev/null || true  # a failed start leaves a helper behind
done
exit 1
"""

README = """\
A federation at {host}:{port}, with the nodes {names}.

1. Copy server/ to the server and run server/start.sh. Open port {port} only.
2. Give each operator their own folder from nodes/, over a private channel: it holds the node's key.
   They run: start.sh /path/to/their/data.csv
3. On the server, in the app's folder:
   /path/to/server/flwr.sh run . --stream -c 'labels="yes,no" output-dir="/path/to/run"'

docs/deployment.md says what is trusted.
"""


def write_kit(folder: Path, host: str, nodes: Sequence[str], port: int, control_port: int) -> None:
    # These go into scripts and an nginx config, so they may hold nothing that needs quoting.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", host):
        raise UserError(f"--host must be a host name or an IPv4 address, not {host!r}.")
    for name in nodes:
        if not NAME.fullmatch(name):
            raise UserError(
                f"A node's name is up to 64 letters, digits, '-', '_' or '.': {name!r}."
            )
        if [other.casefold() for other in nodes].count(name.casefold()) > 1:
            raise UserError(f"Two nodes are named {name!r}.")
    if port == control_port:
        raise UserError("--port and --control-port must differ.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and may hold keys. Choose a new folder.")

    local = host in ("localhost", "127.0.0.1")
    facts = {"host": host, "port": port, "control_port": control_port, "quiet": QUIET}
    authority, certificate, server_key = keys.server_certificates(host)
    contents: dict[str, str | bytes] = {
        "README.txt": README.format(**facts, names=", ".join(nodes)),
        "server/ca.crt": authority,
        "server/server.pem": certificate,
        "server/server.key": server_key,
        "server/nginx.conf": NGINX.format(**facts, listen=f"{'127.0.0.1:' * local}{port} ssl"),
        "server/start.sh": SERVER.format(**facts),
        "server/flwr.sh": FLWR.format(**facts),
    }
    for name in nodes:
        contents[f"nodes/{name}/node.key"], contents[f"server/nodes/{name}.pub"] = keys.node_keys()
        contents[f"nodes/{name}/ca.crt"] = authority
        contents[f"nodes/{name}/start.sh"] = NODE.format(**facts, name=name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    usual = os.umask(0o077)  # only the owner reads anything, from its first byte on
    try:
        for name, content in contents.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            if path.suffix == ".sh":
                path.chmod(0o700)
    finally:
        os.umask(usual)
