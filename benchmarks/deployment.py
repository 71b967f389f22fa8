"""Time a deployed round with almost no training beside Flower carrying two plain arrays.

python benchmarks/deployment.py    # RoBERTa-large, two nodes, TLS, the proxy and a database
"""

import json
import subprocess
import sys
import time

import tomli_w

from subspace_fl.deploy.rehearsal import LocalFederation
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport import launcher

MODEL, ROUNDS, NODES = "FacebookAI/roberta-large", 2, ("north", "south")
PLAIN_APP = """
import pathlib, time
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.train()
def echo(message, context):
    received = message.content["arrays"].to_numpy_ndarrays()
    arrays = [array + np.float32(np.random.rand()) for array in received]
    return Message(RecordDict({{"arrays": ArrayRecord(arrays)}}), reply_to=message)

@server.main()
def main(grid, context):
    started = time.perf_counter()
    for _ in range({rounds}):
        arrays = list(np.random.rand(2, {numbers} // 2).astype("f4"))
        content = RecordDict({{"arrays": ArrayRecord(arrays)}})
        messages = [Message(content, node, "train") for node in grid.get_node_ids()]
        replies = grid.send_and_receive(messages)
        assert [reply.has_content() for reply in replies] == [True, True]
    pathlib.Path({result!r}).write_text(str((time.perf_counter() - started) / {rounds}))
"""
STOCK_LOAD = f"""
import peft, transformers
transformers.logging.set_verbosity_error()
transformers.AutoTokenizer.from_pretrained({MODEL!r})
base = transformers.AutoModelForMultipleChoice.from_pretrained({MODEL!r})
peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
"""


def time_ours(federation):
    folder = RunFolder(federation.folder / "run")
    keys = {"model": MODEL, "task": "multiple-choice", "num-server-rounds": ROUNDS, "eval-every": 0}
    keys |= {"max-local-examples": 1, "output-dir": str(folder.path)}
    if not launcher.flwr_run(federation.app, federation.run_arguments(keys), federation.env):
        sys.exit("The run failed.")
    return folder.progress()["seconds"] / ROUNDS, folder.metrics()[1]["bytes_up"] // 4 // len(NODES)


def time_plain(federation, numbers):
    (app := federation.folder / "plain").mkdir()
    (app / "app.py").write_text(
        PLAIN_APP.format(rounds=ROUNDS, numbers=numbers, result=str(app / "seconds"))
    )
    table = {
        "publisher": "subspace-fl",
        "components": {"serverapp": "app:server", "clientapp": "app:client"},
    }
    project = {"project": {"name": "plain", "version": "1.0.0"}, "tool": {"flwr": {"app": table}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    launcher.flwr_run(app, [], federation.env)
    return float((app / "seconds").read_text())


def time_model_load(env):
    started = time.perf_counter()
    for process in [subprocess.Popen([sys.executable, "-c", STOCK_LOAD], env=env) for _ in NODES]:
        process.wait()
    return time.perf_counter() - started


if __name__ == "__main__":
    with launcher.scratch_space() as (scratch, services):
        local = LocalFederation(scratch, services, NODES)
        local.env["OMP_NUM_THREADS"] = "1"
        rows = ({"ctx": f"row {n}", "endings": ["b", "c"], "label": 0} for n in range(12))
        (data := scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for name in NODES:
            local.start_node(name, data)
        ours, size = time_ours(local)
        plain, load = time_plain(local, size), time_model_load(local.env)
    print(
        f"a round: {ours:.1f} s; two plain arrays: {plain:.1f} s; a stock model load: {load:.1f} s"
    )
    print(
        f"{ours / (plain + load):.2f} of their sum; {(ours - load) / plain:.2f} of the arrays' "
        "time after the load"
    )
