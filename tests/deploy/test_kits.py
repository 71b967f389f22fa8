"""Setting up a federation: keys stay where they are made, and only an operator changes a roster."""

import subprocess
import sys

import pytest
from cryptography import x509
from sites import Sites

from subspace_fl.client.home import Home
from subspace_fl.common.errors import UserError
from subspace_fl.config.run_config import parse, with_absolute_paths
from subspace_fl.privacy.roster import Roster


@pytest.fixture
def sites(tmp_path, settings):
    return Sites(tmp_path, settings(), "ab")


@pytest.fixture
def join(sites, command, tmp_path):
    def carry_out(name, data="a.jsonl", folder="new"):
        invitation = tmp_path / "server/invitation.json"
        command("join", invitation, tmp_path / folder, "--name", name, "--data", tmp_path / data)
        return tmp_path / folder / f"{name}.card.json"

    return carry_out


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_private_key_is_anywhere_but_in_its_owners_folder(sites, tmp_path):
    private = list(tmp_path.glob("*/*.key"))
    assert len(private) == 6 and all(key.stat().st_mode & 0o077 == 0 for key in private)
    for key in private:
        forms = key.read_bytes(), key.read_bytes().hex().encode()
        holders = [p for p, found in contents(tmp_path).items() if any(f in found for f in forms)]
        assert holders == [key]


def test_adding_removing_and_renewing_change_no_other_sites_folder(sites, join, command, tmp_path):
    before, old = contents(tmp_path / "a"), sites.kit.roster.fingerprint
    certificate = (tmp_path / "server/server.pem").read_bytes()
    assert "Sites: a, b, c" in command("admit", tmp_path / "server", join("c"))
    assert old in command("dismiss", tmp_path / "server", "c")
    command("renew", tmp_path / "server")
    renewed = (tmp_path / "server/server.pem").read_bytes()
    authority = x509.load_pem_x509_certificate((tmp_path / "a/ca.crt").read_bytes())
    x509.load_pem_x509_certificate(renewed).verify_directly_issued_by(authority)
    assert renewed != certificate and contents(tmp_path / "a") == before


def test_a_roster_is_pinned_only_with_its_fingerprint_and_the_nodes_own_key(
    sites, join, command, tmp_path
):
    old, roster = sites.kit.roster, tmp_path / "server/roster.json"
    command("admit", tmp_path / "server", join("c"))
    with pytest.raises(UserError, match="not this roster's fingerprint"):
        command("pin", tmp_path / "a", roster, "--fingerprint", old.fingerprint)
    assert Home(tmp_path / "a").member.roster == old
    command("pin", tmp_path / "a", roster, "--fingerprint", sites.kit.roster.fingerprint.lower())
    assert Home(tmp_path / "a").member.roster.sites.keys() == set("abc")
    roster.write_text(Roster(sites=old.sites | {"a": bytes(32)}).model_dump_json())
    with pytest.raises(UserError, match="does not list a with this node's key"):
        command("pin", tmp_path / "a", roster)


def test_a_fingerprint_covers_every_name_and_key_and_no_order():
    one, two = bytes(32), b"1" * 32
    rosters = {"a": one, "b": two}, {"b": two, "a": one}, {"a": two, "b": one}, {"a": one, "c": two}
    first, same, *others = (Roster(sites=sites).fingerprint for sites in rosters)
    assert first == same and len({first, *others}) == 3


@pytest.mark.parametrize("name", ["a", "A"])
def test_a_second_site_cannot_take_a_name(sites, join, command, tmp_path, name):
    before = sites.kit.roster
    with pytest.raises(UserError, match="sites have one name"):
        command("admit", tmp_path / "server", join(name))
    assert sites.kit.roster == before


@pytest.mark.parametrize("name", ["$(a)", "../a", "а"])
def test_a_name_that_is_not_plain_is_refused(join, tmp_path, name):
    with pytest.raises(UserError, match="A site's name is"):
        join(name)
    assert not (tmp_path / "new").exists()


def test_a_host_that_is_not_plain_is_refused(command, tmp_path):
    with pytest.raises(UserError, match="--host must be"):
        command("prepare", tmp_path / "kit", "--host", "h; true")


def test_a_file_that_cannot_be_read_stops_the_join_and_the_start(sites, join, written, tmp_path):
    rows = "text,label\n" + "a,b\n" * 2000 + "c,\n"
    with pytest.raises(UserError, match="row 2002"):
        join("c", data=written(rows))
    (tmp_path / "a.jsonl").write_text("{")
    started = subprocess.run(
        [sys.executable, "-m", "subspace_fl", "node", tmp_path / "a"],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert started.returncode == 1 and "a.jsonl, row 1" in started.stderr


def test_raw_text_joins_only_if_its_operator_says_so(sites, command, written, tmp_path):
    joining = "join", tmp_path / "server/invitation.json", tmp_path / "new", "--name", "c"
    data = "--data", written("text,source\none,a\ntwo,b\n")
    with pytest.raises(UserError, match="set task=text"):
        command(*joining, *data)
    assert not (tmp_path / "new").exists()
    command(*joining, *data, "--set", "task=text")
    assert Home(tmp_path / "new").settings["task"] == "text"


def test_kits_of_version_0_2_stop_with_the_upgrade_step(command, tmp_path):
    script = subprocess.run(
        [sys.executable, "-m", "subspace_fl.node", "name=a"], capture_output=True
    )
    assert script.returncode == 1 and b"subspace-fl join" in script.stderr
    (tmp_path / "flwr.sh").touch()
    for arguments in (["submit", "--server", tmp_path], ["prepare", "x", "--host=h", "--node=a"]):
        with pytest.raises(UserError, match="subspace-fl join"):
            command(*arguments)


def test_labels_come_from_a_file(written, tmp_path):
    written('\ufeffit\'s "late", again\r\n\r\n lost \n', "labels.txt")
    config = with_absolute_paths(parse({"labels": "labels.txt"}), tmp_path)
    assert config.reading.labels == ('it\'s "late", again', "lost")
