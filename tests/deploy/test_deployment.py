"""A real proxy, SuperLink and nodes on loopback, started by their own scripts.

The tests run in order on one federation, since starting one takes a while.
"""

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
import tomli_w
import torch
import transformers

from subspace_fl.client import record
from subspace_fl.deploy.rehearsal import LocalFederation
from subspace_fl.deploy.submit import write_app
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport import launcher
from subspace_fl.transport.launcher import Service

pytestmark = pytest.mark.skipif(
    not (shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or "CI" in os.environ),
    reason="the deployment tests need nginx",
)

MARKER = "zebra-7f3a9"
NAMES = ["north", "south", "west"]
# Added to the submitted app: its server records all that it gets, and its client leaves a trace.
RECORD_REPLIES = """
def _recording(grid, context, main=app._main):
    from subspace_fl.transport.envelope import open_reply
    pull = grid.pull_messages
    def recorded(ids):
        replies = list(pull(ids))
        with open({record!r}, "ab") as file:
            file.write(b"".join(part for reply in replies for part in open_reply(reply)))
        return replies
    grid.pull_messages = recorded
    main(grid, context)
app._main = _recording
"""
# Added to the package that the nodes' operators have installed.
FAIL_ON_CUE = """
def _failing(model, task, rows, *rest, train=loop.train):
    import os, pathlib, time
    from subspace_fl.model.hardware import memory_advice
    cue = pathlib.Path(os.environ["CUE"])
    fault = cue.read_text() if cue.exists() else ""
    cue.unlink(missing_ok=True)
    with cue.with_suffix(".workers").open("a") as file:
        print(os.getpid(), id(model), file=file)
    if fault == "quote":
        raise ValueError(task.tokenizer.decode(rows[0].ids[0]))
    if fault == "memory":
        memory_advice()(torch.empty)(2**60, dtype=torch.uint8)
    if fault == "crash":
        os.kill(os.getpid(), 9)
    if fault == "hang":
        time.sleep(999)
    return train(model, task, rows, *rest)
loop.train = _failing
"""


def append(file, text):
    with file.open("a") as source:
        source.write(text)


@pytest.fixture(scope="module")
def site(tmp_path_factory, model_folder):
    folder, base = tmp_path_factory.mktemp("site"), model_folder("roberta")
    with ExitStack() as services, pytest.MonkeyPatch.context() as patch:
        for proxy in ("http_proxy", "https_proxy"):  # a closed port: nothing may go that way
            patch.setenv(proxy, f"http://127.0.0.1:{launcher.free_port()}")
        patch.delenv("no_proxy", raising=False)
        federation = LocalFederation(folder, services)
        app, installed = write_app(folder / "app"), write_app(folder / "installed")
        append(
            app / "subspace_fl/server_app.py",
            RECORD_REPLIES.format(record=str(folder / "received")),
        )
        append(
            app / "subspace_fl/client_app.py", f"open({str(folder / 'bundle-ran')!r}, 'w').close()"
        )
        append(installed / "subspace_fl/client/work.py", FAIL_ON_CUE)
        nodes = {}

        def add(**settings):
            for name in settings:
                rows = tiny.rows("classification", 30 + len(name), seed=ord(name[0]))
                rows = [row | {"text": f"{MARKER} {row['text']}"} for row in rows]
                data = tiny.write_jsonl(folder / f"{name}.jsonl", rows)
                settings[name] = {"data": data, "model": base} | settings[name]
            federation.add_sites(settings, [])
            for name in settings:
                federation.allow(name, epsilon="none")

        def start(name):
            nodes[name] = federation.start_node(
                name, CUE=str(folder / f"{name}.cue"), PYTHONPATH=str(installed)
            )

        def submit(name, **changes):
            config = {
                "model": base,
                "labels": ",".join(tiny.WORDS),
                "rank": 2,
                "epsilon": "none",
                "classifier": "skew-aware",  # a fit's sums take a while
                "output-dir": str(folder / name),
            }
            config |= {key.replace("_", "-"): value for key, value in changes.items()}
            (folder / "run.toml").write_text(tomli_w.dumps(config))
            command = [folder / "server/flwr.sh", "run", ".", "--stream", "-c", folder / "run.toml"]
            (folder / f"{name}.log").unlink(missing_ok=True)
            stream = Service(command, federation.env, folder / f"{name}.log", app)
            services.callback(stream.close)
            return stream, RunFolder(folder / name)

        add(north={}, south={}, west={})
        yield SimpleNamespace(
            folder=folder,
            base=base,
            federation=federation,
            nodes=nodes,
            app=app,
            add=add,
            start=start,
            submit=submit,
            services=services,
        )


def log_of(stream):
    stream.process.wait(timeout=300)
    return stream.log.read_text()


def test_the_nodes_port_takes_no_run(site, tmp_path):
    authority, port = site.folder / "server/ca.crt", site.federation.port
    (tmp_path / "config.toml").write_text(
        f'[superlink]\ndefault = "x"\n[superlink.x]\n'
        f'address = "127.0.0.1:{port}"\nroot-certificates = "{authority}"'
    )
    outsider = site.federation.env | {"FLWR_HOME": str(tmp_path)}
    assert subprocess.run(["flwr", "run", "."], cwd=site.app, env=outsider).returncode
    flwr = str(site.folder / "server/flwr.sh")
    assert launcher.flwr_json([flwr, "ls"], site.federation.env)["runs"] == []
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


def test_a_clock_that_is_fast_is_named(site):
    script = "import time; now = time.time; time.time = lambda: now() + 8\n"
    script += "from subspace_fl.cli import main; main()"
    command = [sys.executable, "-c", script, "node", site.folder / "north"]
    done = subprocess.run(
        command, env=site.federation.env, capture_output=True, text=True, timeout=99
    )
    assert done.returncode == 1 and re.search(r"clock is [789] s ahead", done.stderr)


def test_masked_nodes_give_the_simulations_numbers_and_run_no_submitted_code(site, run, command):
    for name in NAMES:
        site.start(name)
    keys = {"min_nodes": 3, "batch_size": 64, "classifier": "plain"}  # no order of rows counts
    stream, folder = site.submit("masked", num_server_rounds=2, **keys)
    assert "a sum has at least 2 nodes" in log_of(stream)
    files = {"data": str(site.folder / "*.jsonl"), "eval_data": "", "partitioner": "files"}
    simulated = run(model=site.base, secure_sum=True, evaluation="federated", **files, **keys)
    for ours, theirs in zip(folder.metrics(), simulated.metrics(), strict=True):
        numbers = {key: value for key, value in theirs.items() if isinstance(value, float)}
        near = {key: pytest.approx(value, rel=1e-3, abs=1e-6) for key, value in numbers.items()}
        assert ours == theirs | near
    assert "only sums" in (folder.adapter_path / "README.md").read_text()

    assert not (site.folder / "bundle-ran").exists()
    assert not [path for name in NAMES for path in (site.folder / name).rglob("*.py")]
    assert len(set((site.folder / "north.workers").read_text().splitlines())) == 1  # one load
    (own,) = (site.folder / "north/runs").iterdir()
    assert RunFolder(own).weights_path.read_bytes() == folder.weights_path.read_bytes()


def test_a_run_survives_its_nodes_faults_a_new_site_and_its_servers_death(site):
    keys = {"round_timeout": 25, "max_failed_rounds": 9}
    stream, folder = site.submit("faults", num_server_rounds=999, **keys)

    def wait_for(condition):
        nothing_yet = {"clients": [], "dropped": {}}
        stream.wait_until(lambda: condition(folder.progress().get("metrics", nothing_yet)))

    wait_for(lambda row: row["clients"] == NAMES)
    for fault, reason in (
        ("memory", "Out of memory"),
        ("quote", "ValueError"),
        ("crash", "its worker died"),
        ("hang", "no reply in time"),
    ):
        (site.folder / "south.cue").write_text(fault)
        stream.wait_until(
            lambda reason=reason: re.search(f"dropped south: .*{reason}", stream.log.read_text())
        )
    wait_for(lambda row: row["clients"] == ["north", "west"])
    wait_for(lambda row: row["clients"] == NAMES)  # it came back by itself

    halved = site.folder / "bfloat16"
    auto = transformers.AutoModelForMaskedLM
    auto.from_pretrained(site.base, dtype=torch.bfloat16).save_pretrained(halved)
    tiny.tokenizer("roberta").save_pretrained(halved)
    site.add(east={"model": str(halved), "quantize": True, "rank": 1})  # while the run goes on
    site.start("east")
    wait_for(lambda row: len(row["clients"]) == 4)

    site.federation.server.close(grace=0)
    stream.close()
    site.federation.kit.renew()
    done = folder.progress()["round"]
    site.federation.server = site.federation.start_server()
    more = {"num_server_rounds": done + 1, "resume": True, "round_timeout": 150, "min_nodes": 4}
    assert f"from round {done}" in log_of(site.submit("faults", **more)[0])
    assert [row["round"] for row in folder.metrics()] == list(range(done + 2))


def test_a_dismissed_site_is_shut_out(site):
    site.federation.kit.dismiss("east")
    assert site.nodes["east"].process.wait(timeout=100) == 1
    assert "Is it admitted?" in site.nodes["east"].log.read_text()
    site.federation.add_sites({}, [])


def test_changed_data_stops_a_resumed_run_and_submit_says_so(site, tmp_path):
    append(site.folder / "north.jsonl", '{"text": "cat", "label": "animal"}\n')
    keys = ["resume=true", f"output-dir={site.folder / 'faults'}", "num-server-rounds=999"]
    command = [sys.executable, "-m", "subspace_fl", "submit", "--server", site.folder / "server"]
    done = subprocess.run(
        [*command, *(f"-s{key}" for key in keys)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=site.federation.env,
    )
    assert done.returncode == 1 and "did not complete" in done.stderr
    assert "north: its data has changed" in done.stdout and "Traceback" not in done.stdout


def test_no_text_or_count_of_a_node_reached_the_server(site):
    assert MARKER in (site.folder / "south.log").read_text()  # the error that quoted a row
    server = [site.folder / name for name in ("received", "server.log", "masked.log", "faults.log")]
    for name in ("server", "masked", "faults"):
        server += [path for path in (site.folder / name).rglob("*") if path.is_file()]
    received = server[0].read_bytes()
    assert b"mask_key" in received and b"num-examples" not in received and b"loss" not in received
    assert not [path for path in server if leaks(path.read_bytes())]
    assert "CLEAR" not in record.summarise(site.folder / "south")


def test_operators_can_relax_their_own_nodes_and_it_is_said(site):
    site.nodes["west"].close()
    site.federation.allow("south", allow_unmasked=True)
    site.federation.allow("west", allow_unmasked=True)
    home = site.folder / "west"
    stock = ["flower-supernode", "--superlink", f"127.0.0.1:{site.federation.port}"]
    stock += [
        "--root-certificates",
        home / "ca.crt",
        "--auth-supernode-private-key",
        home / "connection.key",
    ]
    stock += [
        "--host",
        "127.0.0.1",
        "--port",
        str(launcher.free_port()),
        "--node-config",
        f"home='{home}'",
    ]
    with closing(Service(stock, site.federation.env, site.folder / "stock.log")):
        stream, folder = site.submit("relaxed", secure_sum=False, num_server_rounds=1, eval_every=0)
        log = log_of(stream)
    assert "north: its policy does not allow secure-sum=false" in log
    assert folder.metrics()[1]["by_client"].keys() == {"south", "west"}
    card = (folder.adapter_path / "README.md").read_text()
    for said in (
        "south allows its updates to be sent unmasked",
        "west runs the code that is submitted",
    ):
        assert said in log and said in card
    assert "each node's own update" in card and (site.folder / "bundle-ran").exists()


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


def test_the_rehearsal_runs_from_any_folder_and_stops_cleanly(site, settings, tmp_path):
    site.services.close()
    config = settings("instruction", num_server_rounds=1, output_dir="out")
    (tmp_path / "run.toml").write_text(config.to_toml())
    command = [sys.executable, "-m", "subspace_fl", "rehearse", "run.toml"]
    shown = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "in 2 sums with: north, south, west" in shown and "pinned the roster" in shown
    assert "does not allow secure-sum=false" in shown and "CLEAR" not in shown
    assert re.search(r"budget, ε = 8, it has spent (3.99|4.00)", shown)  # nothing asked for privacy
    assert RunFolder(tmp_path / "out").metrics()[1]["clients"] == NAMES
    assert not (tmp_path / "out/generations.json").exists()
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]
