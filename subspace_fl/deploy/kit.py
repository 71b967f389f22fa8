"""A federation's kit: a folder for the server and one for each node, each with a start script."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from subspace_fl.client.node import NAME
from subspace_fl.common.errors import UserError
from subspace_fl.deploy import keys

TEMPLATES = Path(__file__).with_name("templates")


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

    def filled(template: str, **more: str) -> str:
        text = (TEMPLATES / template).read_text("utf-8")
        facts = {"host": host, "port": port, "control_port": control_port}
        return jinja2.Template(text, keep_trailing_newline=True).render(facts | more)

    authority, certificate, server_key = keys.server_certificates(host)
    contents: dict[str, str | bytes] = {
        "README.txt": filled("README.txt", names=", ".join(nodes)),
        "server/ca.crt": authority,
        "server/server.pem": certificate,
        "server/server.key": server_key,
        "server/nginx.conf": filled("nginx.conf", listen=f"{'127.0.0.1:' * local}{port} ssl"),
        "server/start.sh": filled("server.sh"),
        "server/flwr.sh": filled("flwr.sh"),
    }
    for name in nodes:
        contents[f"nodes/{name}/node.key"], contents[f"server/nodes/{name}.pub"] = keys.node_keys()
        contents[f"nodes/{name}/ca.crt"] = authority
        contents[f"nodes/{name}/start.sh"] = filled("node.sh", name=name)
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
