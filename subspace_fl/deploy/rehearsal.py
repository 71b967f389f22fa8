"""A whole deployment on this machine, set up and started as its operators would."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import tomli_w

from subspace_fl import experiment
from subspace_fl.client import record
from subspace_fl.client.home import Home
from subspace_fl.client.ledger import Ledger
from subspace_fl.common import files
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Policy, Reading
from subspace_fl.config.run_config import Config, key_name, keys_that, read_toml
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import training_sources
from subspace_fl.data.store_writer import person_hash
from subspace_fl.deploy import node_kit, server_kit
from subspace_fl.deploy.submit import submit
from subspace_fl.transport import launcher
from subspace_fl.transport.launcher import Service

NODES = ("north", "south", "west")
PERSON = "person"  # the column of the sites' files
SHORT_WAIT = {"round-timeout": 4}


class LocalFederation:
    """A running server, whose sites join and start one by one. `services` stops them all."""

    def __init__(self, folder: Path, services: ExitStack) -> None:
        self.folder, self._services = folder, services
        self.env = launcher.private_environment(folder / "home")
        self.port = launcher.free_port()
        server_kit.prepare(folder / "server", "127.0.0.1", self.port, launcher.free_port())
        self.kit = server_kit.ServerKit(folder / "server")
        self.server = self.start_server()

    def start_server(self) -> Service:
        server = self._start([self.kit.folder / "start.sh"], "server")
        server.wait_until(lambda: launcher.is_listening(self.port))
        return server

    def add_sites(self, settings: Mapping[str, dict[str, Any]], models: list[str]) -> None:
        """They join and are admitted, and then every site pins the new roster."""
        invitation = self.kit.folder / "invitation.json"
        self.kit.admit(
            [node_kit.join(invitation, self.folder / n, n, s, models) for n, s in settings.items()]
        )
        for name in self.kit.roster.sites:
            home = Home(self.folder / name)
            node_kit.pin(home, node_kit.read_roster(home, self.kit.folder / "roster.json"))

    def allow(self, name: str, **policy: Any) -> None:
        """Edit a site's policy, as its operator would."""
        file = self.folder / name / "node.toml"
        settings = read_toml(file)
        settings["policy"] |= {key_name(key): value for key, value in policy.items()}
        files.write_whole(file, tomli_w.dumps(settings))

    def start_node(self, name: str, **env: str) -> Service:
        return self._start([self.folder / name / "start.sh"], name, **env)

    def _start(self, command: Sequence[str | Path], name: str, **env: str) -> Service:
        service = Service(command, self.env | env, self.folder / f"{name}.log")
        self._services.callback(service.close)
        return service


def rehearse(config: Config) -> None:
    with launcher.scratch_space() as (folder, services):
        data_files = {name: folder / f"{name}.jsonl" for name in NODES}
        keys = _deal_rows(config, list(data_files.values()))
        keys["min-nodes"] = len(NODES)
        keys.setdefault("num-server-rounds", 3)
        log.info("Starting the SuperLink and its proxy. %s each make their keys.", ", ".join(NODES))
        federation = LocalFederation(folder, services)
        _start_sites(federation, config, keys["task"], data_files)
        submit(federation.kit, keys, federation.env)

        if config.rules.secure_sum is not False:
            log.info("A second run now asks for unmasked updates, which no operator has allowed.")
            prying = {"secure-sum": False, "resume": False, "output-dir": str(folder / "prying")}
            with suppress(UserError):  # the record shows how it ended
                submit(federation.kit, keys | prying | SHORT_WAIT, federation.env, quiet=True)
        home = Home(folder / NODES[0])
        summary = f"{record.summarise(home.path)}\n\n{Ledger(home)}"
        log.info("\nWhat left %s, as `subspace-fl audit` tells it:\n%s\n", NODES[0], summary)
    log.info("The rehearsal is over, and its processes have ended.")


def _start_sites(
    federation: LocalFederation, config: Config, task: str, data_files: Mapping[str, Path]
) -> None:
    own, hub_ids = {"device": config.machine.device, "task": task}, []
    if pattern := config.answers.answer_pattern:
        own["answer-pattern"] = pattern
    if config.privacy.privacy_unit_column:
        own["privacy-unit-column"] = PERSON
    if Path(model := config.basics.model).is_absolute():
        own["model"] = model
    else:
        hub_ids.append(model)
    federation.add_sites({n: {"data": str(file), **own} for n, file in data_files.items()}, hub_ids)
    log.info("All have pinned the roster %s.", federation.kit.roster.fingerprint)
    threads = max(1, (os.cpu_count() or 1) // len(NODES))
    for name in NODES:
        if config.rules.secure_sum is False:
            federation.allow(name, allow_unmasked=True)
        if (epsilon := config.privacy.epsilon) != "auto":
            room = {} if epsilon == "none" else {"budget": 2 * epsilon}
            federation.allow(name, epsilon=epsilon, **room)
        federation.allow(name, delta=config.privacy.delta)
        federation.start_node(name, OMP_NUM_THREADS=str(threads))


def _deal_rows(config: Config, targets: Sequence[Path]) -> dict[str, Any]:
    """Deal the config's rows to the files in turn. Returns the keys that a deployed run takes."""
    sources = training_sources(config.datasets)
    reader = Reader.for_sources(config, sources)
    with ExitStack() as stack:
        opened = [stack.enter_context(target.open("w")) for target in targets]
        for index, (_, row, _, person, _) in enumerate(reader.every_entry(sources)):
            place = person_hash(person) if person else index
            columns = row.as_columns() | ({PERSON: person} if person else {})
            opened[place % len(opened)].write(json.dumps(columns) + "\n")
    dealt = {*keys_that(Policy.SIMULATED), *(key_name(key.name) for key in fields(Reading))}
    keys = {key: value for key, value in config.given.items() if key not in dealt}
    settled = experiment.prepare(config)[0].config.as_dict()
    return keys | {key: settled[key] for key in ("task", "labels", "label-range")}
