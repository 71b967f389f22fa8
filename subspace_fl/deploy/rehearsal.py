"""A whole deployment on this machine, set up and started as its operators would."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from subspace_fl.client import record
from subspace_fl.client.home import Home
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Policy, Reading
from subspace_fl.config.run_config import Config, key_name, keys_that
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import training_sources
from subspace_fl.deploy import node_kit, server_kit
from subspace_fl.deploy.submit import submit
from subspace_fl.tasks.base import classes
from subspace_fl.transport import launcher
from subspace_fl.transport.launcher import Service

NODES = ("north", "south", "west")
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

    def allow_unmasked(self, name: str) -> None:
        file = self.folder / name / "node.toml"
        file.write_text(file.read_text().replace("unmasked = false", "unmasked = true"))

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
        summary = record.summarise(folder / NODES[0])
        log.info("\nWhat left %s, as `subspace-fl audit` tells it:\n%s\n", NODES[0], summary)
    log.info("The rehearsal is over, and its processes have ended.")


def _start_sites(
    federation: LocalFederation, config: Config, task: str, data_files: Mapping[str, Path]
) -> None:
    own, hub_ids = {"device": config.machine.device, "task": task}, []
    if Path(model := config.basics.model).is_absolute():
        own["model"] = model
    else:
        hub_ids.append(model)
    federation.add_sites({n: {"data": str(file), **own} for n, file in data_files.items()}, hub_ids)
    log.info("All have pinned the roster %s.", federation.kit.roster.fingerprint)
    threads = max(1, (os.cpu_count() or 1) // len(NODES))
    for name in NODES:
        if config.rules.secure_sum is False:
            federation.allow_unmasked(name)
        federation.start_node(name, OMP_NUM_THREADS=str(threads))


def _deal_rows(config: Config, targets: Sequence[Path]) -> dict[str, Any]:
    """Deal the config's rows to the files in turn. Returns the keys that a deployed run takes."""
    sources = training_sources(config.datasets)
    task = Reader(config.basics.task, config.reading).task_of(sources[0])
    reader = Reader(task, config.reading)
    labels: Counter[str] = Counter()
    rows = (entry.row for source in sources for chunk in reader.entries(source) for entry in chunk)
    with ExitStack() as stack:
        files = [stack.enter_context(target.open("w")) for target in targets]
        for index, row in enumerate(rows):
            files[index % len(files)].write(json.dumps(row.as_columns()) + "\n")
            if row.label:
                labels[row.label] += 1
    dealt = {*keys_that(Policy.SIMULATED), *(key_name(key.name) for key in fields(Reading))}
    keys = {key: value for key, value in config.given.items() if key not in dealt}
    names = config.reading.labels or classes.discover(labels)
    return keys | {"task": task, "labels": json.dumps(names) if names else ""}
