"""What a server can and cannot make a deployed node do, and what the node keeps."""

import json
import random
from dataclasses import replace

import federation
import pytest
import torch
from safetensors.torch import save
from sites import Sites

from subspace_fl import __version__, client_app
from subspace_fl.client import node, record
from subspace_fl.client.home import Home
from subspace_fl.common import files
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Datasets, Reading
from subspace_fl.config.run_config import parse
from subspace_fl.transport import envelope, wire
from subspace_fl.transport.masked_sum import MaskedSum
from subspace_fl.transport.wire import Ask, Packet


@pytest.fixture
def sites(tmp_path, settings):
    return Sites(tmp_path, settings(), "ab")


def greet(sites, **keys):
    config = sites.briefing.config | {key.replace("_", "-"): value for key, value in keys.items()}
    return sites.ask("a", "greet", briefing=replace(sites.briefing, config=config), starting=True)


def test_a_greeting_says_nothing_of_the_rows(sites):
    assert greet(sites).about.model_dump() == {
        "name": "a",
        "rank": 2,
        "roster": sites.kit.roster.fingerprint,
        "least": 2,
        "majority": 2,
        "allows_unmasked": False,
        "runs_submitted_code": False,
    }


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"secure_sum": False}, "does not allow secure-sum=false"),
        ({"rank": 257}, "does not allow rank above 256"),
        ({"local_epochs": 10**9}, "does not allow local-epochs above 100"),
        ({"max_tokens_per_pass": 10**9}, "does not allow max-tokens-per-pass"),
        ({"from_the_future": 1}, "Unknown config key 'from-the-future'"),
    ],
)
def test_a_run_beyond_the_policy_is_refused_by_name(sites, keys, reason):
    assert reason in greet(sites, **keys).failure


@pytest.mark.parametrize("model", ["owner/other", "/etc", "../x", "~/x"])
def test_only_the_operators_models_are_loaded(sites, model):
    sites.edit("a", f'model = "{sites.briefing.config["model"]}"\n', "")
    sites.edit("a", "models = []", 'models = ["owner/model", "/etc"]')
    assert "does not allow the model" in greet(sites, model=model).failure
    allowed = Home(sites.folder / "a").config_for(parse({"model": "owner/model"}))
    assert allowed.basics.model == "owner/model"


def test_a_copy_of_another_base_model_is_refused(sites, model_folder):
    sites.edit("a", sites.briefing.config["model"], str(model_folder("distilbert")))
    assert "a: its base model is not the run's" in greet(sites, pooling="model").failure
    assert "with a base model of the type bert" in greet(sites, pooling="mean").failure


def test_the_run_config_chooses_no_file_column_or_device(sites, settings):
    theirs = {"init_adapter": "/theirs", "output_dir": "/theirs", "eval_split": "test"}
    own = Home(sites.folder / "a").config_for(
        settings(**theirs, label_column="id", device="cuda:3")
    )
    assert own.datasets == Datasets(data=str(sites.folder / "a.jsonl")) and own.reading == Reading()
    assert (own.lora.init_adapter, own.output.output_dir, own.machine.device) == ("", "", "auto")


def test_no_request_gets_an_unmasked_reply_unless_the_operator_allows_it(sites):
    for request in (sites.request, replace(sites.request, summing=None)):
        answer, arrays = sites.send("a", request, "work")
        assert "does not allow an unmasked reply" in answer.failure and not arrays
    sites.edit("a", "unmasked = false", "unmasked = true")
    assert sites.send("a", request, "work")[0].metrics["num-examples"] > 0
    assert "IN THE CLEAR: its update" in record.summarise(sites.folder / "a")


def test_a_bad_row_is_told_to_the_operator_alone(sites, caplog):
    (sites.folder / "a.jsonl").write_text('{"text": "a", "label": "secret"}')
    assert greet(sites).failure == "a: its data cannot be used; the node's own log has the details"
    assert "row 1: the label 'secret'" in caplog.text


def test_versions_that_cannot_work_together_are_named(sites):
    values = wire.pack(Ask(step="greet", briefing=sites.briefing)).values
    patch = f"{__version__.rpartition('.')[0]}.99"
    refusal = f"a: subspace-fl 0.3.0 and {__version__} cannot work together"
    for version, failure in ((patch, ""), ("0.3.0", refusal)):
        packet = Packet(json.dumps(json.loads(values) | {"version": version}).encode())
        assert wire.read_answer(sites.nodes["a"].answer(packet)).failure == failure


@pytest.mark.parametrize("operator", [{}, {"name": "a", "data": "x"}, {"partition-id": 0}])
def test_a_stock_node_without_a_home_stops_with_the_upgrade_step(sites, operator):
    message = envelope.address(wire.pack(Ask(step="greet", briefing=sites.briefing)), 5)
    reply = client_app.app(message, federation.context(**operator))
    assert "subspace-fl join" in wire.read_answer(envelope.open_reply(reply)).failure


def test_a_stock_node_carries_a_sum_from_process_to_process(sites):
    contexts = {name: federation.context(home=str(sites.folder / name)) for name in "ab"}

    def call(packets):
        replies = {
            n: client_app.app(envelope.address(p, 5), contexts[n]) for n, p in packets.items()
        }
        return {name: envelope.open_reply(reply) for name, reply in replies.items()}

    total = MaskedSum(call, sites.briefing, sites.request, sites.size).over(["a", "b"])
    assert (total.vector == sites.plain("a") + sites.plain("b")).all() and not contexts["a"].state


def test_the_record_has_every_message_and_the_node_keeps_the_result(sites, command):
    sent = []

    def call(packets):
        answers = sites.call(packets)
        sent.append(answers["a"])
        return answers

    greet(sites)
    last = replace(sites.request, train=None, last=True)
    MaskedSum(call, sites.briefing, last, last.layout(sites.tallies).size).over(["a", "b"])
    run, _, *entries = files.read_lines(sites.folder / "a/record.jsonl")
    assert run["config"] == sites.briefing.config
    (result,) = (entry for entry in entries if entry["event"] == "result")
    entries.remove(result)
    for entry, packet in zip(entries, sent, strict=True):
        assert entry["sent"].keys() - {"masked array"} == json.loads(packet.values).keys()
        assert entry["sent"].get("masked array", {"bytes": 0})["bytes"] == len(packet.arrays)
    shares = json.loads(sent[-1].values)["shares"].values()
    assert not [share for share in shares if share in json.dumps(entries)]
    summary = command("audit", sites.folder / "a")
    assert (
        "in 1 sums with: a, b" in summary and "under a mask" in summary and "CLEAR" not in summary
    )
    assert f"loss {result['scores']['loss']:.4g}" in summary
    assert "label" in json.loads(command("predict", result["folder"], "the cat"))


def test_a_full_folder_takes_no_more(sites):
    sites.edit("a", "gigabytes = 20", "gigabytes = 1e-6")
    assert greet(sites).failure == node.FULL and not (sites.folder / "a/record.jsonl").exists()


def test_an_adapter_that_is_not_the_runs_is_refused(sites):
    sites.edit("a", "unmasked = false", "unmasked = true")
    wider = {
        n: torch.cat([t, t], int("lora_B" in n)) if "lora" in n else t
        for n, t in sites.start.items()
    }
    name = next(iter(sites.start))
    for adapter in (wider, {name: sites.start[name]}, sites.start | {name: sites.start[name] / 0}):
        answer, _ = sites.send("a", replace(sites.request, train=adapter), "work")
        assert "it was sent an adapter" in answer.failure


ODD = [None, True, -1, 2**70, 1e308, "", "../../x", "é" * 999, [], [[]], {}, {"a": {}}, "00" * 32]


def mutated(value, draw):
    if isinstance(value, dict) and value and draw.random() < 0.85:
        key = draw.choice([*value, "extra"])
        return value | {key: mutated(value.get(key), draw)}
    if isinstance(value, list) and value and draw.random() < 0.85:
        return [mutated(value[0], draw), *value[1:]]
    return draw.choice(ODD)


def test_no_message_crashes_the_decoder_or_writes_outside_the_nodes_folder(sites):
    genuine = []
    MaskedSum(
        lambda packets: genuine.append(packets["a"]) or sites.call(packets),
        *(sites.briefing, sites.request, sites.size),
    ).over(["a", "b"])
    around, outcomes = sorted(sites.folder.iterdir()), []
    for seed in range(1500):
        draw = random.Random(seed)
        values, arrays = draw.choice(genuine)
        if seed % 3:
            values = json.dumps(mutated(json.loads(values), draw)).encode()
        else:
            which = draw.randrange(1 + bool(arrays))
            parts = [bytearray(values), bytearray(arrays)]
            place = draw.randrange(min(len(parts[which]), 2000))
            parts[which][place : place + draw.choice([1, 1, 9999])] = draw.randbytes(
                draw.randrange(3)
            )
            values, arrays = map(bytes, parts)
        try:
            wire.read_request(wire.read(Ask, Packet(values)), arrays)
            outcomes.append("read")
        except UserError:
            outcomes.append("refused")
        if seed < 300:
            answer = wire.read_answer(sites.nodes["a"].answer(Packet(values, arrays)))
            assert "own log has the details" not in answer.failure, seed
    assert outcomes.count("read") > 100 < outcomes.count("refused")
    assert sorted(sites.folder.iterdir()) == around


@pytest.mark.parametrize(
    "packet",
    [
        Packet(b"[" * 100_000),
        Packet(b" " * 2**21),
        Packet(b'{"version": "%b", "briefing": {"run_id": "../x"}}' % __version__.encode()),
    ],
    ids=range(3),
)
def test_an_unreadable_message_is_refused_and_noted(sites, packet):
    assert "a message" in wire.read_answer(sites.nodes["a"].answer(packet)).failure
    assert "unreadable messages" in record.summarise(sites.folder / "a")


def test_arrays_are_what_their_bytes_hold():
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    for content in (
        len(header).to_bytes(8, "little") + header.encode(),
        save({"x": torch.ones(2).half()}),
    ):
        with pytest.raises(UserError, match="array"):
            wire.load_arrays(content)


def test_a_node_remembers_its_data_for_the_whole_run():
    for digest in ("mine", "a namesake's on this machine"):
        node.check_same_data("run", "a", [digest], starting=True)
    node.check_same_data("run", "a", ["mine"], starting=False)
    node.check_same_data("run", "late", ["new"], starting=False)
    with pytest.raises(UserError, match="has changed"):
        node.check_same_data("run", "a", ["edited"], starting=False)
