"""An operator's side: making a node's keys, pinning the roster, and running the node."""

import os
import re
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from subspace_fl.client.home import Home, NodePolicy, own_settings
from subspace_fl.client.ledger import Ledger
from subspace_fl.common import files, paths
from subspace_fl.common.console import log
from subspace_fl.common.errors import OLD_KIT, Refusal, UserError
from subspace_fl.config.keys import RAW_TEXT
from subspace_fl.config.run_config import parse
from subspace_fl.deploy import keys
from subspace_fl.deploy.papers import Card, Invitation, read_paper, write_private_folder
from subspace_fl.privacy.enough import warn_if_too_few
from subspace_fl.privacy.roster import NAME_PATTERN, Roster
from subspace_fl.transport.launcher import own_environment


def join(
    invitation_file: Path, folder: Path, name: str, given: dict[str, Any], models: list[str]
) -> Path:
    """Returns the file that the operator sends back."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise UserError(f"A site's name is up to 64 letters, digits, '-', '_' or '.': {name!r}.")
    if strange := [model for model in models if not paths.is_hub_id(model)]:
        raise UserError(f"--model takes a Hub id. For a local copy, write --set model={strange[0]}")
    invitation, settings = read_paper(Invitation, invitation_file), own_settings(given, Path.cwd())
    policy = NodePolicy(models=models)
    if check_data(settings, policy, sites=1) == RAW_TEXT != settings.get("task"):
        raise UserError(
            "The data has no column that is known as labels. Set label-column or, if a run may "
            "learn to write these texts themselves, set task=text."
        )
    signing_key, (private, public) = Ed25519PrivateKey.generate(), keys.node_keys()
    card = Card(
        name=name,
        signing_key=signing_key.public_key().public_bytes_raw(),
        connection_key=public.decode(),
    )
    allowed = policy.model_dump(by_alias=True, exclude_none=True)
    about = {"name": name, "server": invitation.server, **settings, "policy": allowed}
    write_private_folder(
        folder,
        {
            "node.toml": tomli_w.dumps(about),
            "signing.key": signing_key.private_bytes_raw(),
            "connection.key": private,
            "ca.crt": invitation.authority,
            "start.sh": (Path(__file__).with_name("templates") / "node.sh").read_bytes(),
            f"{name}.card.json": card.model_dump_json(indent=2),
        },
    )
    return folder / f"{name}.card.json"


def open_home(folder: Path) -> Home:
    if not (folder / "node.toml").exists():
        raise UserError(
            OLD_KIT if (folder / "node.key").exists() else f"{folder} is not a node's folder."
        )
    return Home(folder.absolute())


def read_roster(home: Home, file: Path) -> Roster:
    roster = read_paper(Roster, file)
    if roster.sites.get(home.name) != home.signing_key.public_key().public_bytes_raw():
        raise UserError(f"{file} does not list {home.name} with this node's key.")
    if len(roster.sites) < 2:
        raise UserError(f"{file} lists no other site.")
    return roster


def pin(home: Home, roster: Roster) -> None:
    files.write_whole(home.path / "roster.json", roster.model_dump_json(indent=2))


def check_data(settings: dict[str, Any], policy: NodePolicy, sites: int) -> str:
    """Read every row now, so that no run waits for a file that cannot be used. Returns its task."""
    from subspace_fl.data.reader import Reader
    from subspace_fl.data.sources import evaluation_sources, training_sources
    from subspace_fl.tasks import task_class

    config = parse(settings)
    sources = training_sources(config.datasets)
    reader = Reader.for_sources(config, sources)
    rows, people, labels = 0, set(), set[str]()
    for entry in reader.every_entry(sources):
        rows += 1
        people.add(entry.person)
        labels.update(task_class(reader.task).classes_in(entry.row))
    held_out = sum(1 for _ in reader.every_entry(evaluation_sources(config.datasets)))
    if not rows:
        raise UserError(
            f"{config.datasets.data} has no usable rows. {reader.first_skipped}".strip()
        )
    log.info("%-10s %s rows for %s", "data", f"{rows + held_out:,}", reader.task)
    if policy.epsilon != "none":
        units = len(people) if reader.unit_column else rows
        units = round(units * (1 if held_out else 1 - config.datasets.eval_fraction))
        warn_if_too_few(units, sites, len(labels), policy.epsilon, people=bool(reader.unit_column))
    return reader.task


def run_node(home: Home) -> None:
    from subspace_fl.client.worker import Worker
    from subspace_fl.transport import fleet

    try:
        me, policy = home.member, home.policy
    except Refusal:
        raise UserError(
            f"No roster is pinned. Run: subspace-fl pin {home.path} roster.json"
        ) from None
    log.info("%-10s %s: %s", "roster", me.roster.fingerprint, ", ".join(sorted(me.roster.sites)))
    if policy.allow_unmasked or me.least < me.roster.majority:
        log.warning(
            "%-10s relaxed: allow-unmasked=%s, min-peers=%d",
            "policy",
            policy.allow_unmasked,
            me.least,
        )
    log.info("%-10s %s", "privacy", str(Ledger(home)))
    os.environ["SUBSPACE_FL_CACHE"] = str(home.path / "cache")  # where its policy bounds it
    os.environ["no_proxy"] = own_environment()["no_proxy"]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    with closing(Worker(home.path)) as worker:
        check_data(home.settings, policy, len(me.roster.sites))
        authority, key = home.path / "ca.crt", home.path / "connection.key"
        fleet.serve(home.server, authority, key, policy.max_message_megabytes * 1e6, worker.answer)
