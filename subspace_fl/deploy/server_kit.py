"""The server's folder: its certificates and scripts, and who is admitted."""

import re
from pathlib import Path
from typing import Annotated

import jinja2
from pydantic import Field, ValidationError

from subspace_fl.common import files
from subspace_fl.common.errors import OLD_KIT, UserError, suggest
from subspace_fl.deploy import keys
from subspace_fl.deploy.papers import Card, Invitation, read_paper, write_private_folder
from subspace_fl.privacy.roster import Roster, Strict
from subspace_fl.transport import launcher

TEMPLATES = Path(__file__).with_name("templates")


class _Ports(Strict):
    host: str
    port: int
    control_port: Annotated[int, Field(ge=1)]


def prepare(folder: Path, host: str, port: int, control_port: int) -> None:
    # It goes into scripts and an nginx config, so it may hold nothing that needs quoting.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", host):
        raise UserError(f"--host must be a host name or an IPv4 address, not {host!r}.")
    if port == control_port:
        raise UserError("--port and --control-port must differ.")
    ports = _Ports(host=host, port=port, control_port=control_port)
    listen = f"{'127.0.0.1:' * (host in ('localhost', '127.0.0.1'))}{port} ssl"

    def filled(template: str) -> str:
        text = (TEMPLATES / template).read_text("utf-8")
        return jinja2.Template(text, keep_trailing_newline=True).render(dict(ports), listen=listen)

    authority, authority_key = keys.authority()
    certificate, key = keys.server_certificate(host, authority_key)
    invitation = Invitation(server=f"{host}:{port}", authority=authority.decode())
    write_private_folder(
        folder,
        {
            "ca.crt": authority,
            "ca.key": authority_key,
            "server.pem": certificate,
            "server.key": key,
            "nginx.conf": filled("nginx.conf"),
            "start.sh": filled("server.sh"),
            "flwr.sh": filled("flwr.sh"),
            "server.json": ports.model_dump_json(indent=2),
            "invitation.json": invitation.model_dump_json(indent=2),
            "roster.json": Roster().model_dump_json(),
        },
    )


class ServerKit:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        if not (self.folder / "server.json").exists():
            is_old = any((self.folder / name).exists() for name in ("flwr.sh", "server/flwr.sh"))
            raise UserError(OLD_KIT if is_old else f"{self.folder} is not a server's folder.")
        self._ports = read_paper(_Ports, self.folder / "server.json")

    @property
    def is_running(self) -> bool:
        return launcher.is_listening(self._ports.control_port)

    @property
    def roster(self) -> Roster:
        return read_paper(Roster, self.folder / "roster.json")

    def admit(self, card_files: list[Path]) -> None:
        cards = [*self._cards(), *(read_paper(Card, file) for file in card_files)]
        self._write(list({card.model_dump_json(): card for card in cards}.values()))

    def dismiss(self, name: str) -> None:
        if name not in self.roster.sites:
            raise UserError(f"No site is named {name!r}. {suggest(name, self.roster.sites)}")
        self._write([card for card in self._cards() if card.name != name])

    def renew(self) -> None:
        """Nodes trust the authority, which stays, so none of them notices."""
        certificate, _ = keys.server_certificate(
            self._ports.host,
            (self.folder / "ca.key").read_bytes(),
            (self.folder / "server.key").read_bytes(),
        )
        files.write_whole(self.folder / "server.pem", certificate)

    def _cards(self) -> list[Card]:
        return [read_paper(Card, file) for file in sorted(self.folder.glob("sites/*.json"))]

    def _write(self, cards: list[Card]) -> None:
        try:
            roster = Roster(sites={card.name: card.signing_key for card in cards})
            if len(roster.sites) < len(cards):
                raise UserError(
                    "Two sites have one name. To replace a site's keys, dismiss it first."
                )
        except ValidationError as error:
            raise UserError(f"That would not be a roster: {error.errors()[0]['msg']}.") from None
        (sites := self.folder / "sites").mkdir(exist_ok=True)
        for file in sites.glob("*.json"):
            if file.stem not in roster.sites:
                file.unlink()
        for card in cards:
            files.write_whole(sites / f"{card.name}.json", card.model_dump_json(indent=2))
        files.write_whole(self.folder / "roster.json", roster.model_dump_json(indent=2))
        if self.is_running:
            self._tell_superlink(cards)

    def _tell_superlink(self, cards: list[Card]) -> None:
        """Make the keys that it lets in those of these cards."""
        memo = self.folder / "registered.json"
        node_ids = files.read_json(memo) if memo.exists() else {}
        wanted = {card.connection_key for card in cards}
        for key in node_ids.keys() - wanted:
            self._flwr("unregister", str(node_ids.pop(key)))
            files.write_json(memo, node_ids)
        for key in wanted - node_ids.keys():
            files.write_whole(file := self.folder / "registering.pub", key)
            node_ids[key] = self._flwr("register", str(file))["node-id"]
            files.write_json(memo, node_ids)
            file.unlink()

    def _flwr(self, *arguments: str) -> dict[str, object]:
        command = [str(self.folder / "flwr.sh"), "supernode", *arguments]
        return launcher.flwr_json(command, launcher.own_environment())
