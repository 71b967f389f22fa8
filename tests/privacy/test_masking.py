"""Real nodes against a server that loses messages, keeps every byte, or lies."""

import random
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sites import Sites

from subspace_fl.client.home import Home
from subspace_fl.deploy import node_kit
from subspace_fl.privacy import masking
from subspace_fl.privacy.roster import Roster
from subspace_fl.transport import wire
from subspace_fl.transport.masked_sum import MaskedSum
from subspace_fl.transport.wire import Answer, Ask

NAMES = ["a", "b", "c", "d", "e"]
STEPS = ["advertise", "share", "mask", "confirm", "reveal"]


@pytest.fixture(scope="module")
def sites(tmp_path_factory, settings):
    return Sites(tmp_path_factory.mktemp("sites"), settings(), NAMES)


@pytest.fixture(scope="module")
def plain(sites):
    return {name: sites.plain(name) for name in NAMES}


def add_up(sites, lost_at, kept=None):
    """From its step in `lost_at` on, a node's answers do not arrive. `kept` gets even those."""

    def call(packets):
        answers = sites.call(packets)
        for name, packet in packets.items():
            step = wire.read(Ask, packet).step
            if kept is not None:
                kept[name, step] = answers[name]
            if STEPS.index(step) >= STEPS.index(lost_at.get(name, "reveal")) and name in lost_at:
                answers[name] = wire.pack(Answer(failure="lost"))
        return answers

    return MaskedSum(call, sites.briefing, sites.request, sites.size).over(sites.names)


def looks_random(vector):
    return 0.4 < np.mean(np.abs(vector.astype(float)) > 2.0**62) < 0.6


DROPOUTS = [{}, *({"b": step} for step in STEPS)]
DROPOUTS += [
    dict(zip(r.sample(NAMES, 2), r.choices(STEPS, k=2), strict=True))
    for r in map(random.Random, range(8))
]


@pytest.mark.parametrize("lost_at", DROPOUTS, ids=str)
def test_the_sum_is_exact_whoever_drops_out_at_whichever_step(sites, plain, lost_at):
    total = add_up(sites, lost_at, kept := {})
    survivors = [name for name in NAMES if lost_at.get(name, "reveal") in STEPS[3:]]
    assert total.clients == survivors and total.failures.keys() == set(NAMES) - set(survivors)
    assert (total.vector == sum(plain[name] for name in survivors)).all()
    assert all(looks_random(np.frombuffer(kept[name, "mask"].arrays, "<i8")) for name in survivors)


@pytest.mark.parametrize("step", STEPS)
def test_without_a_majority_there_is_no_sum(sites, step):
    assert add_up(sites, dict.fromkeys("abc", step)).vector is None


def test_no_mask_is_used_twice(sites):
    first, second = (sites.up_to_masks()[1]["a"] for _ in range(2))
    assert looks_random(first - second)


def test_a_late_reply_stays_masked_though_the_server_has_its_key(sites, plain):
    add_up(sites, {"b": "mask"}, kept := {})
    adverts = [wire.read_answer(kept[name, "advertise"]).advert for name in NAMES]
    revealed = {name: wire.read_answer(kept[name, "reveal"]).shares for name in "acde"}
    seed = masking.Shamir.combine([(NAMES.index(n) + 1, revealed[n]["b"]) for n in "acd"])
    assert masking._public(seed) == adverts[1].mask_key
    view = masking._view(sites.terms(sites.request), adverts)
    pair_masks = [masking._pair_mask(seed, "b", peer, view) for peer in adverts if peer.name != "b"]
    late = np.frombuffer(kept["b", "mask"].arrays, "<i8").copy()
    masking._add_masks(late, [(key, -sign) for key, sign in pair_masks])
    assert looks_random(late - plain["b"])
    # Only its own mask is left, whose seed no peer gave out.
    own_mask = masking._derive(sites.nodes["b"].masker.own_seed, "own mask", view)
    masking._add_masks(late, [(own_mask, -1)])
    assert (late == plain["b"]).all()


def test_a_node_reveals_once_and_signs_one_list(sites):
    sites.up_to_masks()
    signatures = {name: sites.ask(name, "confirm", survivors=NAMES).signature for name in NAMES}
    assert sites.ask("a", "reveal", signatures=signatures).shares.keys() == set(NAMES)
    assert "no sum under way" in sites.ask("a", "reveal", signatures=signatures).failure
    assert "out of turn" in sites.ask("c", "confirm", survivors=["a", "c", "d"]).failure


def test_a_server_that_tells_nodes_different_lists_gets_one_kind_of_share(sites):
    sites.up_to_masks()
    lists = dict.fromkeys("abc", NAMES) | dict.fromkeys("de", NAMES[1:])  # a is in, or it is out
    signatures = {n: sites.ask(n, "confirm", survivors=own).signature for n, own in lists.items()}
    assert "signed another list" in sites.ask("d", "reveal", signatures=signatures).failure
    alike = {name: signatures[name] for name in "de"}
    assert "needs 3 nodes" in sites.ask("e", "reveal", signatures=alike).failure


def test_a_node_that_is_sent_another_model_shares_nothing(sites):
    other = replace(sites.request, train={name: 0 * tensor for name, tensor in sites.start.items()})
    adverts = [
        *sites.advertise("abcd"),
        sites.ask("e", "advertise", terms=sites.terms(other)).advert,
    ]
    assert (
        "e is not on its roster, or was asked" in sites.ask("a", "share", adverts=adverts).failure
    )

    boxes = {
        sender: sent["a"]
        for sender, sent in sites.share(sites.advertise()).items()
        if sender != "a"
    }
    answer, vector = sites.send("a", other, "mask", boxes=boxes)
    assert "other work than it signed for" in answer.failure and not len(vector)


def test_nodes_that_are_shown_different_peers_do_not_mask_together(sites):
    adverts = sites.advertise()
    boxes = {name: sites.ask(name, "share", adverts=adverts).boxes for name in "abc"}
    boxes["d"] = sites.ask("d", "share", adverts=adverts[:4]).boxes
    assert "d was told other things" in sites.mask("a", boxes)[0].failure


def test_the_server_cannot_play_a_peer(sites):
    me = Home(sites.folder / "b").member
    for name in ("b", "ghost"):
        forger = replace(me, name=name, key=Ed25519PrivateKey.generate())
        forged = masking.Masker(terms=sites.terms(sites.request)).advertise(forger, 2)
        adverts = [*sites.advertise("ac"), forged]
        assert f"{name} is not on its roster" in sites.ask("a", "share", adverts=adverts).failure


def test_an_old_advert_whose_key_is_known_cannot_be_played_again(sites):
    old = sites.advertise()
    old_boxes = sites.share(old)
    adverts = [*sites.advertise("ac"), old[1]]
    boxes = {name: sites.ask(name, "share", adverts=adverts).boxes for name in "ac"}
    assert "b was told other things" in sites.mask("a", boxes | {"b": old_boxes["b"]})[0].failure


def test_a_node_refuses_too_few_peers_at_every_step(sites):
    few = "a sum needs 3 nodes, and this one has 2"
    adverts = sites.advertise()
    assert sites.ask("a", "share", adverts=adverts[:2]).failure == few
    assert "twice" in sites.ask("b", "share", adverts=[*adverts[:2], adverts[0]]).failure
    boxes = sites.share(sites.advertise())
    assert sites.mask("a", {"b": boxes["b"]})[0].failure == few
    sites.up_to_masks()
    assert sites.ask("a", "confirm", survivors=["a", "b"]).failure == few
    assert "twice" in sites.ask("b", "confirm", survivors=["b", "b", "b"]).failure
    assert "not in the sum" in sites.ask("c", "confirm", survivors=["a", "b", "d"]).failure


def test_only_operators_decide_how_few_are_enough(tmp_path, settings):
    sites = Sites(tmp_path, settings(), NAMES)
    for name in "ab":
        sites.edit(name, "[policy]", "[policy]\nmin-peers = 2")
    sites.edit("e", "[policy]", "[policy]\nmin-peers = 5")
    assert add_up(sites, dict.fromkeys("cde", "advertise")).clients == ["a", "b"]
    assert add_up(sites, dict.fromkeys("bde", "advertise")).vector is None
    assert add_up(sites, {"a": "mask"}).vector is None and add_up(sites, {}).clients == NAMES


def test_directions_that_too_few_nodes_train_are_not_summed(tmp_path, settings):
    sites = Sites(tmp_path, settings(), "abc", c={"rank": 1})
    assert add_up(sites, {}).clients == list("abc")
    total = add_up(sites, {"b": "mask"})
    assert total.vector is None and "only 1 nodes in the sum have rank 2" in total.failures["a"]


def test_a_node_with_another_roster_is_left_out_by_name(tmp_path, settings):
    sites = Sites(tmp_path, settings(), "abc")
    node_kit.pin(Home(tmp_path / "c"), Roster(sites=sites.kit.roster.sites | {"new": bytes(32)}))
    total = add_up(sites, {})
    assert total.clients == ["a", "b"] and "another roster" in total.failures["c"]
    assert "c has another roster" in sites.ask("a", "share", adverts=sites.advertise()).failure
