"""A real proxy, SuperLink and SuperNodes on loopback, started by the kit's own scripts.

The tests run in order on one federation, since starting one takes a while.
"""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPSConnection
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tiny
import torch
import transformers

from subspace_fl.deploy import keys
from subspace_fl.deploy.rehearsal import LocalFederation
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport import launcher
from subspace_fl.transport.launcher import Service

pytestmark = pytest.mark.skipif(
    not (shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or "CI" in os.environ),
    reason="the deployment tests need nginx",
)

MARKER = "zebra-7f3a9"
# Added to the submitted app: the server records all that it gets, and nodes fail on cue.
RECORD_REPLIES = """
def _recording(grid, context, main=app._main):
    pull = grid.pull_messages
    def recorded(ids):
        replies = list(pull(ids))
        with open({record!r}, "a") as file:
            for reply in replies:
                print(reply, file=file)
                arrays = reply.content.array_records.values() if reply.has_content() else ()
                file.flush()
                file.buffer.write(b"".join(a.data for record in arrays for a in record.values()))
        return replies
    grid.pull_messages = recorded
    main(grid, context)
app._main = _recording
"""
FAIL_ON_CUE = """
def _failing(model, task, rows, *rest, train=loop.train):
    import os, pathlib, time, torch
    cue = pathlib.Path(os.environ["CUE"])
    fault = cue.read_text() if cue.exists() else ""
    if fault == "quote":
        raise ValueError(task.tokenizer.decode(rows[0].ids[0]))
    if fault == "memory":
        loop.batches = lambda *_: torch.empty(2**60, dtype=torch.uint8)
    if fault == "hang":
        cue.with_suffix(".hanging").touch()
    while fault == "hang" and cue.exists():
        time.sleep(0.2)
    return train(model, task, rows, *rest)
loop.train = _failing
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, model_folder):
    folder, base = tmp_path_factory.mktemp("site"), model_folder("roberta")
    with ExitStack() as services:
        federation = LocalFederation(folder, services, ["north", "south", "west"])
        with (federation.app / "subspace_fl/server_app.py").open("a") as source:
            source.write(RECORD_REPLIES.format(record=str(folder / "received.txt")))
        with (federation.app / "subspace_fl/client/work.py").open("a") as source:
            source.write(FAIL_ON_CUE)
        rows = [
            row | {"text": f"{MARKER} {row['text']}"} for row in tiny.rows("classification", 90, 0)
        ]
        for name, own in {"north": rows[:60], "south": rows[60::3], "west": rows[61:]}.items():
            tiny.write_jsonl(folder / f"{name}.jsonl", own)
        nodes = {}

        def start(name, *settings):
            if name in nodes:
                nodes[name].close()
            own = (f"model={base}", *settings)
            nodes[name] = federation.start_node(
                name, folder / f"{name}.jsonl", *own, CUE=str(folder / name)
            )

        def submit(name, **changes):
            config = {
                "model": base,
                "labels": ",".join(tiny.WORDS),
                "rank": 2,
                "output-dir": str(folder / name),
            }
            config |= {key.replace("_", "-"): value for key, value in changes.items()}
            command = ["flwr", "run", ".", "--stream", *federation.run_arguments(config)]
            (folder / f"{name}.log").unlink(missing_ok=True)
            stream = Service(command, federation.env, folder / f"{name}.log", federation.app)
            services.callback(stream.close)
            return stream, RunFolder(folder / name)

        yield SimpleNamespace(
            folder=folder, base=base, federation=federation, nodes=nodes, start=start, submit=submit
        )


def log_of(stream):
    stream.process.wait(timeout=300)
    return stream.log.read_text()


def test_only_the_owner_reads_the_keys(site):
    private = list((site.folder / "kit").rglob("*.key"))
    assert len(private) == 4 and all(key.stat().st_mode & 0o077 == 0 for key in private)


def test_without_a_key_the_nodes_port_neither_takes_a_run_nor_admits_a_node(site, tmp_path):
    authority, port = site.folder / "kit/server/ca.crt", site.federation.port
    (tmp_path / "config.toml").write_text(
        f'[superlink]\ndefault = "x"\n[superlink.x]\n'
        f'address = "127.0.0.1:{port}"\nroot-certificates = "{authority}"'
    )
    outsider = site.federation.env | {"FLWR_HOME": str(tmp_path)}
    assert subprocess.run(["flwr", "run", "."], cwd=site.federation.app, env=outsider).returncode
    listing = subprocess.check_output(
        [site.folder / "kit/server/flwr.sh", "ls", "--format", "json"], env=site.federation.env
    )
    assert json.loads(listing)["runs"] == []
    for path in (
        "/v1/control/start-run",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/runtime/x",
    ):
        tls = ssl.create_default_context(cafile=authority)
        with closing(HTTPSConnection("127.0.0.1", port, context=tls)) as connection:
            connection.request("POST", path)
            assert connection.getresponse().status == 403

    (tmp_path / "own.key").write_bytes(keys.node_keys()[0])
    command = [
        "flower-supernode",
        "--superlink",
        f"127.0.0.1:{port}",
        "--root-certificates",
        authority,
    ]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        str(launcher.free_port()),
        "--auth-supernode-private-key",
        tmp_path / "own.key",
    ]
    with closing(Service(command, outsider, tmp_path / "node.log")) as refused:
        refused.wait_until(lambda: "Exit Code: 305" in refused.log.read_text())


def test_unlike_nodes_train_together_and_another_base_model_is_refused(site):
    halved = site.folder / "bfloat16"
    transformers.AutoModelForMaskedLM.from_pretrained(
        site.base, dtype=torch.bfloat16
    ).save_pretrained(halved)
    tiny.tokenizer("roberta").save_pretrained(halved)
    site.start("north", "max-tokens-per-pass=64", "gradient-checkpointing=true")
    site.start("south", f"model={halved}", "quantize=true", "rank=1")  # it sees one class only
    site.start("west", f"model={tiny.save_model('roberta', site.folder / 'other', seed=1)}")
    stream, folder = site.submit("unlike", num_server_rounds=1)
    log = log_of(stream)
    assert "Waiting for nodes: 0 of the 2" in log and "west: its base model is not the run's" in log
    last = folder.metrics()[1]
    own = last["by_client"]
    held = own["north"]["rows"] + own["south"]["rows"]
    assert sorted(last["clients"]) == ["north", "south"] and last["examples"] == 60 + 10 - held
    assert last["loss"] == pytest.approx(sum(s["rows"] * s["loss"] for s in own.values()) / held)


def test_a_run_survives_its_nodes_faults_and_its_servers_death(site):
    cues = {name: site.folder / name for name in site.nodes}
    site.nodes["west"].close()
    cues["south"].write_text("memory")
    keys = {"round_timeout": 45, "min_replies": 1}
    stream, folder = site.submit("faults", num_server_rounds=99, **keys)

    def wait_for(condition):
        stream.wait_until(
            lambda: condition(folder.progress().get("metrics", {"clients": [], "dropped": {}}))
        )

    stream.wait_until(folder.checkpoint_path.exists)
    site.start("west")
    wait_for(lambda row: "Out of memory" in row["dropped"].get("south", ""))
    cues["south"].write_text("quote")
    wait_for(lambda row: "ValueError" in row["dropped"].get("south", ""))
    wait_for(lambda row: "west" in row["clients"])  # it joined late

    for name in ("south", "west"):
        cues[name].write_text("hang")
    stream.wait_until(cues["west"].with_suffix(".hanging").exists)
    site.nodes["west"].close(grace=0)  # it dies in the middle of its training
    wait_for(lambda row: row["dropped"].keys() == {"south", "west"})
    assert folder.progress()["metrics"]["dropped"]["south"] == "no reply in time"
    cues["south"].unlink(), cues["west"].unlink()
    site.start("west")
    wait_for(lambda row: len(row["clients"]) == 3)  # both are back
    assert "dropped south: no reply in time" in stream.log.read_text()

    site.federation.server.close(grace=0)
    stream.close()
    done = folder.progress()["round"]
    site.federation.server = site.federation.start_server()
    log = log_of(
        site.submit(
            "faults", num_server_rounds=done + 1, resume=True, **keys | {"round_timeout": 150}
        )[0]
    )
    assert f"from round {done}" in log
    assert [row["round"] for row in folder.metrics()] == list(range(done + 2))


def test_changed_data_and_twin_names_stop_a_run(site):
    site.nodes["south"].close()
    with (site.folder / "north.jsonl").open("a") as file:
        file.write('{"text": "cat", "label": "animal"}\n')
    log = log_of(site.submit("faults", num_server_rounds=99, resume=True)[0])
    assert "north: its data has changed" in log and "Traceback" not in log
    site.start("west", "name=north")
    assert "two nodes are named 'north'" in log_of(site.submit("twins")[0])


def leaks(content):
    """Whether it holds the marker, as text or as token ids, written out or in an array."""
    ids = tiny.tokenizer("roberta").encode(MARKER, add_special_tokens=False)
    forms = [np.array(ids, kind).tobytes() for kind in ("<u2", "<i4", "<i8", "<f4", "<f8")]
    written = rb"(\.0)?[\s,]+".join(b"%d" % token for token in ids)
    return any(form in content for form in (MARKER.encode(), *forms)) or re.search(written, content)


def test_the_search_for_leaks_finds_a_rows_tokens():
    ids = np.array(tiny.tokenizer("roberta").encode(f"{MARKER} cat"))
    forms = (
        ids.tobytes(),
        ids.astype("f4").tobytes(),
        str(ids).encode(),
        str(ids.tolist()).encode(),
    )
    assert all(map(leaks, forms)) and not leaks(ids[::-1].tobytes())


def test_no_text_of_a_row_reached_the_server(site):
    assert MARKER in (site.folder / "south.log").read_text()  # the error that quoted a row
    server = [
        site.folder / name for name in ("received.txt", "server.log", "unlike.log", "faults.log")
    ]
    for name in ("kit/server", "unlike", "faults"):
        server += [path for path in (site.folder / name).rglob("*") if path.is_file()]
    assert b"num-examples" in server[0].read_bytes()
    assert not [path for path in server if leaks(path.read_bytes())]


def test_the_rehearsal_runs_from_any_folder_and_stops_cleanly(site, settings, tmp_path):
    for node in site.nodes.values():
        node.close()
    config = settings("instruction", num_server_rounds=1, output_dir="out")
    (tmp_path / "run.toml").write_text(config.to_toml())
    subprocess.run(
        [sys.executable, "-m", "subspace_fl", "rehearse", "run.toml"], cwd=tmp_path, check=True
    )
    folder = RunFolder(tmp_path / "out")
    assert folder.metrics()[1]["by_client"].keys() == {"north", "south", "west"}
    assert not (folder.path / "generations.json").exists()
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]
