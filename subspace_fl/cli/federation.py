"""`prepare` and `rehearse`."""

from pathlib import Path
from typing import Annotated

import typer

from subspace_fl.cli.options import Assignments, ConfigFile
from subspace_fl.common.console import show_log


def prepare(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
    host: Annotated[str, typer.Option(help="The server's name or address, as nodes reach it.")],
    node: Annotated[list[str], typer.Option(metavar="NAME", help="A node. Repeatable.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port for nodes.")] = 8443,
    control_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The SuperLink's own, on the server's loopback.")
    ] = 8000,
) -> None:
    """Make certificates, keys and start scripts for a federation.

    Example: subspace-fl prepare federation --host fl.example.org --node north --node south
    """
    from subspace_fl.deploy.kit import write_kit

    write_kit(folder.absolute(), host, node, port, control_port)
    print((folder / "README.txt").read_text())


def rehearse(file: ConfigFile = None, assignments: Assignments = None) -> None:
    """Run a real deployment on this machine, and stop it.

    Starts the proxy, a SuperLink and three SuperNodes with TLS and keys, and splits the config's
    data (the demo's by default) between the nodes. Needs nginx.
    """
    from subspace_fl.config.run_config import with_absolute_paths
    from subspace_fl.runs.folder import load_config

    settings = with_absolute_paths(load_config(file, assignments or ()), Path.cwd())
    from subspace_fl.deploy.rehearsal import rehearse as carry_out

    show_log()
    carry_out(settings)
