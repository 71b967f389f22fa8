"""The commands of a deployment: the server's owner's, the operators', and the rehearsal."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from subspace_fl.cli.options import Assignments, ConfigFile, config_from
from subspace_fl.common.console import show_log
from subspace_fl.common.errors import OLD_KIT, UserError
from subspace_fl.config.keys import Basics

if TYPE_CHECKING:
    from subspace_fl.privacy.roster import Roster

NewFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")]
Server = Annotated[Path, typer.Argument(metavar="SERVER", help="The folder that `prepare` made.")]
Node = Annotated[Path, typer.Argument(metavar="NODE", help="The folder that `join` made.")]


def prepare(
    folder: NewFolder,
    host: Annotated[str, typer.Option(help="The server's name or address, as nodes reach it.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port for nodes.")] = 8443,
    control_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The SuperLink's own, on the server's loopback.")
    ] = 8000,
    node: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
) -> None:
    """On the server: make its certificates and scripts, and an invitation.

    Example: subspace-fl prepare server --host fl.example.org
    """
    from subspace_fl.deploy import server_kit

    if node:
        raise UserError(f"--node is gone. {OLD_KIT}")
    server_kit.prepare(folder.absolute(), host, port, control_port)
    print(f"Run {folder / 'start.sh'}, and open port {port} only.")
    print(f"Send {folder / 'invitation.json'} to each operator, for `subspace-fl join`.")


def join(
    invitation: Annotated[Path, typer.Argument(help="The server's invitation.json.")],
    folder: NewFolder,
    name: Annotated[str, typer.Option(help="This site's name.")],
    data: Annotated[str, typer.Option(help="Its rows: a file or a folder.")],
    model: Annotated[
        list[str] | None,
        typer.Option(help=f"A base model that runs may use. Repeatable. [default: {Basics.model}]"),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """On a node: make its keys and its policy.

    Example: subspace-fl join invitation.json node --name north --data tickets.csv
    """
    from subspace_fl.config.run_config import split_assignment
    from subspace_fl.deploy import node_kit

    show_log()
    given = {"data": data} | dict(map(split_assignment, assignments or ()))
    card = node_kit.join(invitation, folder, name, given, model or [Basics.model])
    print(f"Send {card} to the server's owner. It holds only public keys.")
    print(f"{folder / 'node.toml'} says what this node allows.")


def admit(
    server: Server,
    cards: Annotated[list[Path] | None, typer.Argument(help="What `join` gave operators.")] = None,
) -> None:
    """On the server: add sites to the roster, and show it.

    Example: subspace-fl admit server north.card.json south.card.json
    """
    from subspace_fl.deploy.server_kit import ServerKit

    (kit := ServerKit(server)).admit(cards or [])
    _show(kit.roster)
    if cards:
        print(f"Send {server / 'roster.json'} to every operator, for `subspace-fl pin`.")


def dismiss(server: Server, name: Annotated[str, typer.Argument(help="A site's name.")]) -> None:
    """On the server: take a site off the roster, and shut it out."""
    from subspace_fl.deploy.server_kit import ServerKit

    (kit := ServerKit(server)).dismiss(name)
    _show(kit.roster)
    print(f"Send {server / 'roster.json'} to every operator, for `subspace-fl pin`.")


def renew(server: Server) -> None:
    """On the server: renew its certificate for two years. Nodes need do nothing."""
    from subspace_fl.deploy.server_kit import ServerKit

    ServerKit(server).renew()
    print(f"Renewed. Stop {server / 'start.sh'} and run it again.")


def pin(
    node: Node,
    roster_file: Annotated[
        Path, typer.Argument(metavar="ROSTER", help="The server's roster.json.")
    ],
    fingerprint: Annotated[str, typer.Option(help="As the other operators read it out.")] = "",
) -> None:
    """On a node: accept a roster as its peers, once all operators have the same fingerprint.

    Example: subspace-fl pin node roster.json
    """
    from subspace_fl.deploy import node_kit

    home = node_kit.open_home(node)
    _show(roster := node_kit.read_roster(home, roster_file))
    if not fingerprint:
        question = "Did the operator of each of these sites tell you this fingerprint themselves?"
        if not typer.confirm(question):
            raise UserError("Nothing is pinned.")
    elif "".join(fingerprint.upper().split()) != "".join(roster.fingerprint.split()):
        raise UserError("That is not this roster's fingerprint. Nothing is pinned.")
    node_kit.pin(home, roster)
    print(f"Pinned. {node / 'start.sh'} starts the node; one that is running needs no restart.")


def node(folder: Node) -> None:
    """On a node: run it until it is stopped. Its start.sh calls this."""
    from subspace_fl.deploy import node_kit

    show_log()
    node_kit.run_node(node_kit.open_home(folder))


def audit(node: Node) -> None:
    """On a node: summarise all that has left it. Its record.jsonl has every message."""
    from subspace_fl.client import record
    from subspace_fl.client.ledger import Ledger
    from subspace_fl.deploy import node_kit

    home = node_kit.open_home(node)
    print(record.summarise(home.path), Ledger(home), sep="\n\n")


def submit(
    file: ConfigFile = None,
    assignments: Assignments = None,
    server: Annotated[Path, typer.Option(help="The folder that `prepare` made.")] = Path("server"),
) -> None:
    """On the server: run a config on the federation. The exit code says whether it completed.

    Example: subspace-fl submit run.toml --set labels=labels.txt
    """
    from subspace_fl.deploy import submit as submitting
    from subspace_fl.deploy.server_kit import ServerKit
    from subspace_fl.transport.launcher import own_environment

    submitting.submit(ServerKit(server), config_from(file, assignments).given, own_environment())


def rehearse(file: ConfigFile = None, assignments: Assignments = None) -> None:
    """Run a real deployment on this machine, and stop it.

    Starts the proxy, a SuperLink and three nodes with their own keys, and splits the config's data
    (the demo's by default) between them. Shows what left a node. Needs nginx.
    """
    config = config_from(file, assignments)
    from subspace_fl.deploy.rehearsal import rehearse as carry_out

    show_log()
    carry_out(config)


def _show(roster: "Roster") -> None:
    print(f"Sites: {', '.join(sorted(roster.sites)) or 'none'}\nFingerprint: {roster.fingerprint}")
