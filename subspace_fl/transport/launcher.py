"""`flwr run` with a true exit code, on processes that end with it. `make demo` runs this file.

Left to itself, `flwr run` exits 0 when a run fails, and leaves a SuperLink behind.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from subspace_fl.common import paths
from subspace_fl.common.errors import UserError

START_TIMEOUT = 180.0


def own_environment() -> dict[str, str]:
    """This process's, in which this installation's programs are found and loopback has no proxy."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "no_proxy": ",".join(filter(None, [direct, "127.0.0.1,localhost"])),
    }


def private_environment(home: Path) -> dict[str, str]:
    """Flower's state in `home`, and no calls by Flower or Ray to anything but this machine."""
    home.mkdir(parents=True, exist_ok=True)
    # Without this file in the home folder, Ray asks the cloud's metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return own_environment() | {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache),
        "FLWR_HOME": str(home / "flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to localhost
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Service:
    """A background process that is stopped together with all that it started."""

    def __init__(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        log: Path,
        cwd: Path | None = None,
    ) -> None:
        self.log = log
        with log.open("a") as output:
            self.process = psutil.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not ready():
            if (self.process.poll() is not None and not ready()) or time.monotonic() > deadline:
                raise UserError(f"{self.log.stem} did not start:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.1)

    def close(self, grace: float = 2.0) -> None:
        family = []
        with suppress(psutil.NoSuchProcess):
            family = [self.process, *self.process.children(recursive=True)]
        for sent in (signal.SIGTERM, signal.SIGKILL) if grace else (signal.SIGKILL,):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(sent)
            _, family = psutil.wait_procs(family, timeout=grace or 1)
        with suppress(ProcessLookupError):  # helpers that outlived a failed start
            os.killpg(self.process.pid, signal.SIGKILL)


@contextmanager
def scratch_space() -> Iterator[tuple[Path, ExitStack]]:
    """A temporary folder, and a stack whose services are stopped first, also on SIGTERM."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with tempfile.TemporaryDirectory(prefix="subspace-fl-") as folder, ExitStack() as services:
            yield Path(folder), services
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def simulation_superlink(cwd: Path | None = None, **overrides: str) -> Iterator[dict[str, str]]:
    """A SuperLink as `flwr run` would start it. Yields the environment in which `flwr` finds it."""
    with scratch_space() as (home, services):
        port = free_port()
        env = (
            private_environment(home)
            | {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port)}
            | overrides
        )
        command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
        command += ["--port", str(port), "--control-api-address", f"127.0.0.1:{free_port()}"]
        superlink = Service(command, env, home / "superlink.log", cwd)
        services.callback(superlink.close)
        superlink.wait_until(lambda: is_listening(port))
        yield env


def flwr_json(command: Sequence[str], env: Mapping[str, str]) -> Any:
    done = subprocess.run([*command, "--format", "json"], env=env, capture_output=True, text=True)
    if '"success": true' not in done.stdout:
        raise UserError(f"`flwr {command[1]}` failed: {done.stdout}{done.stderr}".strip())
    return json.loads(done.stdout)


def flwr_run(app: Path, arguments: Sequence[str], env: Mapping[str, str]) -> bool:
    """Submit the app and show its log. Returns whether the run completed."""
    if subprocess.run(["flwr", "run", ".", "--stream", *arguments], env=env, cwd=app).returncode:
        return False
    latest = max(flwr_json(["flwr", "ls"], env)["runs"], key=lambda run: run["pending-at"])
    return latest["status"] == "finished:completed"


if __name__ == "__main__":
    with simulation_superlink() as environment:
        sys.exit(
            0 if flwr_run(paths.PACKAGE.parent, sys.argv[1:], environment) else "The run failed."
        )
