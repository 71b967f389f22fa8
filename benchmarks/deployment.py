"""Time a deployed round with one example: masked, unmasked, and in another version.

    python benchmarks/deployment.py [CLONE]    # CLONE holds version 0.2, to time beside this one

RoBERTa-large, two nodes, TLS, the proxy and a database. Then masking alone, at a larger size.
"""

import json
import os
import resource
import subprocess
import sys
import time

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from subspace_fl.deploy.rehearsal import LocalFederation
from subspace_fl.deploy.submit import submit
from subspace_fl.privacy import masking
from subspace_fl.privacy.roster import Roster
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport import launcher

MODEL, ROUNDS, NODES = "FacebookAI/roberta-large", 5, ("north", "south")
KEYS = {"model": MODEL, "task": "multiple-choice", "num-server-rounds": ROUNDS, "eval-every": 0}
KEYS |= {"max-local-examples": 1, "classifier": "plain"}  # a head's fit is no part of a round
ROWS = 24
LLAMA_8B_NUMBERS = 20_971_520  # at rank 8, on every linear layer
VERSION_0_2 = """
import json, sys
from subspace_fl.deploy.rehearsal import LocalFederation
from subspace_fl.flower import launcher
data, keys, nodes = map(json.loads, sys.argv[1:])
with launcher.scratch_space() as (scratch, services):
    local = LocalFederation(scratch, services, nodes)
    for name in nodes:
        local.start_node(name, data, OMP_NUM_THREADS="1")
    launcher.flwr_run(local.app, local.run_arguments(keys), local.env)
"""


def seconds_a_round(folder):
    return RunFolder(folder).progress()["seconds"] / ROUNDS


def time_rounds(clone):
    found = {}
    with launcher.scratch_space() as (scratch, services):
        rows = ({"ctx": f"row {n}", "endings": ["b", "c"], "label": 0} for n in range(ROWS))
        (data := scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        if clone:
            arguments = str(data), KEYS | {"output-dir": str(scratch / "old")}, NODES
            command = [sys.executable, "-c", VERSION_0_2, *map(json.dumps, arguments)]
            subprocess.run(command, cwd=clone, env=os.environ | {"PYTHONPATH": clone}, check=True)
            found["version 0.2"] = seconds_a_round(scratch / "old")
        local = LocalFederation(scratch, services)
        local.add_sites({name: {"data": str(data)} for name in NODES}, [MODEL])
        for name in NODES:
            local.allow(name, allow_unmasked=True, epsilon="none")
            local.start_node(name, OMP_NUM_THREADS="1")
        for name, masked in (("masked", True), ("unmasked", False)):
            submit(
                local.kit,
                KEYS | {"epsilon": "none", "secure-sum": masked, "output-dir": str(scratch / name)},
                local.env,
            )
            found[name] = seconds_a_round(scratch / name)
    first = next(iter(found.values()))
    print("; ".join(f"{name} {taken:.1f} s, {taken / first:.2f}" for name, taken in found.items()))


def time_masking(count=50):
    keys = {f"site{number}": Ed25519PrivateKey.generate() for number in range(count)}
    roster = Roster(sites={name: key.public_key().public_bytes_raw() for name, key in keys.items()})
    members = [masking.Member(name, key, roster, roster.majority) for name, key in keys.items()]
    pairs = [(masking.Masker(terms=bytes(32)), member) for member in members]
    adverts = [masker.advertise(member, 8) for masker, member in pairs]
    (ours, me), names = pairs[0], list(keys)
    boxes = {peer.name: theirs.share(peer, adverts)[me.name] for theirs, peer in pairs[1:]}
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    ours.share(me, adverts)
    ours.mask(me, bytes(32), boxes, vector := np.ones(LLAMA_8B_NUMBERS, np.int64))
    vector.tobytes()
    ours.confirm(me, names)
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
    print(
        f"{count} nodes, Llama-8B's shapes: {time.perf_counter() - started:.1f} s, {extra:.0f} MB"
    )


if __name__ == "__main__":
    time_masking()
    time_rounds(os.path.abspath(sys.argv[1]) if sys.argv[1:] else None)
