"""Starting a run on a server's federation, from the installed package."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from subspace_fl import __version__
from subspace_fl.common import paths
from subspace_fl.common.errors import UserError
from subspace_fl.config.run_config import DEFAULTS
from subspace_fl.deploy.server_kit import ServerKit
from subspace_fl.transport import launcher


def submit(
    kit: ServerKit, keys: Mapping[str, Any], env: Mapping[str, str], *, quiet: bool = False
) -> None:
    """Show the run's log until it ends. Raises UserError unless it completes."""
    if not kit.is_running:
        raise UserError(f"The server is not running. Start {kit.folder / 'start.sh'} first.")
    flwr = str(kit.folder / "flwr.sh")
    with tempfile.TemporaryDirectory() as scratch:
        app = write_app(Path(scratch, "app"))
        (file := Path(scratch, "run.toml")).write_text(tomli_w.dumps(keys), "utf-8")
        run_id = launcher.flwr_json([flwr, "run", str(app), "-c", str(file)], env)["run-id"]
    try:
        subprocess.run(
            [flwr, "log", str(run_id), "--stream"], env=env, capture_output=quiet, check=False
        )
    except KeyboardInterrupt:
        launcher.flwr_json([flwr, "stop", str(run_id)], env)
        raise UserError("The run is stopped. resume=true goes on from its last round.") from None
    (run,) = launcher.flwr_json([flwr, "ls", "--run-id", str(run_id)], env)["runs"]
    if run["status"] != "finished:completed":
        raise UserError(f"The run did not complete: it is {run['status']}.")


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
