"""A whole deployment on this machine, started by the same scripts that operators use."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import tomli_w

from subspace_fl import __version__
from subspace_fl.common import paths
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Policy, Reading
from subspace_fl.config.run_config import DEFAULTS, Config, key_name, keys_that
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import training_sources
from subspace_fl.deploy.kit import write_kit
from subspace_fl.tasks.base import classes
from subspace_fl.transport import launcher
from subspace_fl.transport.launcher import Service

NODES = ("north", "south", "west")


class LocalFederation:
    """A running server, whose nodes are started one by one. `services` stops them all."""

    def __init__(self, folder: Path, services: ExitStack, names: Sequence[str]) -> None:
        self.folder, self._services = folder, services
        self.env = launcher.private_environment(folder / "home")
        self.port = launcher.free_port()
        write_kit(folder / "kit", "127.0.0.1", names, self.port, launcher.free_port())
        self.server = self.start_server()
        self.env["FLWR_HOME"] = str(folder / "kit/server/flwr-home")
        self.app = write_app(folder / "app")

    def start_server(self) -> Service:
        server = self._start([self.folder / "kit/server/start.sh"], "server")
        server.wait_until(lambda: launcher.is_listening(self.port))
        return server

    def start_node(self, kit_name: str, data: Path | str, *settings: str, **env: str) -> Service:
        script = self.folder / "kit/nodes" / kit_name / "start.sh"
        return self._start(
            [script, data, *settings], kit_name, NODE_PORT=str(launcher.free_port()), **env
        )

    def run_arguments(self, keys: dict[str, Any]) -> list[str]:
        (file := self.folder / "run.toml").write_text(tomli_w.dumps(keys), "utf-8")
        return ["-c", str(file)]

    def _start(self, command: Sequence[str | Path], name: str, **env: str) -> Service:
        service = Service(command, self.env | env, self.folder / f"{name}.log")
        self._services.callback(service.close)
        return service


def write_app(folder: Path) -> Path:
    """This package as a folder that `flwr run` takes. An installed wheel has no pyproject.toml."""
    shutil.copytree(
        paths.PACKAGE, folder / "subspace_fl", ignore=shutil.ignore_patterns("__pycache__")
    )
    components = {f"{side}app": f"subspace_fl.{side}_app:app" for side in ("server", "client")}
    project = {
        "project": {
            "name": "subspace-fl",
            "version": __version__,
            "description": "Federated LoRA fine-tuning",
            "license": "Apache-2.0",
        },
        "tool": {
            "flwr": {
                "app": {"publisher": "subspace-fl", "components": components, "config": DEFAULTS}
            }
        },
    }
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), "utf-8")
    return folder


def rehearse(config: Config) -> None:
    with launcher.scratch_space() as (folder, services):
        data_files = [folder / f"{name}.jsonl" for name in NODES]
        keys = {"num-server-rounds": 3} | _deal_rows(config, data_files) | {"min-nodes": len(NODES)}
        log.info("Starting the SuperLink, its proxy and the nodes %s.", ", ".join(NODES))
        federation = LocalFederation(folder, services, NODES)
        own = [f"model={config.basics.model}"] * Path(config.basics.model).is_absolute()
        threads = str(max(1, (os.cpu_count() or 1) // len(NODES)))
        for name, file in zip(NODES, data_files, strict=True):
            federation.start_node(
                name, file, f"device={config.machine.device}", *own, OMP_NUM_THREADS=threads
            )
        if not launcher.flwr_run(federation.app, federation.run_arguments(keys), federation.env):
            raise UserError("The rehearsal's run failed.")
    log.info("The rehearsal is over, and its processes have ended.")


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
