"""Time a whole `flwr run .` of ten rounds, start-up included, beside a plain Flower + PEFT app.

python benchmarks/whole_run.py DIR    # DIR holds banking77/train.csv and test.csv
"""

import sys
import tempfile
import time
import tomllib
from pathlib import Path

import tomli_w

from subspace_fl.config.run_config import DEFAULTS
from subspace_fl.transport import launcher

HERE = Path(__file__).resolve().parent


def time_run(app, keys, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        if app == HERE.parent:
            keys = keys | {"output-dir": f"{folder}/run"}
        Path(folder, "keys.toml").write_text(tomli_w.dumps(keys))
        cold = {"SUBSPACE_FL_CACHE": f"{folder}/cache", "HF_DATASETS_CACHE": f"{folder}/datasets"}
        started = time.perf_counter()
        with launcher.simulation_superlink(app, **cold) as env:
            if not launcher.flwr_run(app, ["-c", f"{folder}/keys.toml", *arguments], env):
                sys.exit(f"The run of {app} failed.")
            return time.perf_counter() - started


if __name__ == "__main__":
    data, baseline = Path(sys.argv[1]).resolve() / "banking77", HERE / "baseline_app"
    project = tomllib.loads((baseline / "pyproject.toml").read_text())
    shared = project["tool"]["flwr"]["app"]["config"]
    shared |= {
        "model": DEFAULTS["model"],
        "data": f"{data}/train.csv",
        "eval-data": f"{data}/test.csv",
    }
    theirs = time_run(baseline, shared, "--federation-config", "num-supernodes=10")
    same_work = {"model-dropout": True, "classifier": "skew-aware"}  # the baseline fits no head
    ours = time_run(HERE.parent, shared | same_work)
    print(f"subspace-fl {ours:.0f} s, the baseline app {theirs:.0f} s: {theirs / ours:.1f}x")
