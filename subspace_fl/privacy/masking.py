"""Masked sums against a server that may lie: Bonawitz et al. (CCS 2017), with all five rounds.

A node sends y = x + PRG(b) + Σ ±PRG(s_peer) modulo 2⁶⁴. The peers' masks cancel in the sum. Its
peers hold Shamir shares of b and of its mask key, and for one node reveal the one or the other:
b if it is in the sum, and the key if it dropped out. The five steps are `Masker`'s methods.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from subspace_fl.common.errors import Refusal, listing
from subspace_fl.privacy.roster import Key, Name, Roster, Signature, Strict

SEED_BYTES = 16  # what the library's Shamir scheme takes
BLOCK = 2**15  # numbers masked at a time, so that they stay in the processor's cache
NONCE = bytes(12)  # no key is used twice
Share = Annotated[bytes, Field(min_length=SEED_BYTES, max_length=SEED_BYTES)]
Box = Annotated[bytes, Field(min_length=2 * SEED_BYTES + 16, max_length=2 * SEED_BYTES + 16)]


@dataclass(frozen=True)
class Member:
    """A node's lasting part. Its key only signs, so no step can reveal anything about it."""

    name: str
    key: Ed25519PrivateKey
    roster: Roster
    least: int  # the fewest nodes in a sum, itself included


class Advert(Strict):
    """A node's keys for one attempt."""

    name: Name
    roster: Annotated[str, Field(max_length=64)]  # its fingerprint
    least: Annotated[int, Field(ge=2)]
    rank: Annotated[int, Field(ge=1)]
    box_key: Key
    mask_key: Key
    signature: Signature = bytes(64)

    def statement(self, terms: bytes) -> bytes:
        return _statement("advert", terms, self.model_dump_json(exclude={"signature"}))


class Masker(Strict):
    """A node's secrets and progress in one attempt. Each step is taken once, and in order."""

    terms: bytes  # a hash of the run, the round, the attempt and the model that all must train
    done: Literal["advertise", "share", "mask", "confirm", "reveal"] = "advertise"
    box_seed: bytes = Field(default_factory=lambda: secrets.token_bytes(SEED_BYTES))
    key_seed: bytes = Field(default_factory=lambda: secrets.token_bytes(SEED_BYTES))
    own_seed: bytes = Field(default_factory=lambda: secrets.token_bytes(SEED_BYTES))  # b
    adverts: list[Advert] = []
    held: dict[str, bytes] = {}  # by whose they are: a share of its key's seed, and one of its b
    survivors: list[str] = []

    def advertise(self, me: Member, rank: int, least: int = 0) -> Advert:
        """The server may ask for a `least` above the policy's."""
        least = max(least, me.least)
        keys = {"box_key": _public(self.box_seed), "mask_key": _public(self.key_seed)}
        advert = Advert(name=me.name, roster=me.roster.fingerprint, least=least, rank=rank, **keys)
        advert.signature = me.key.sign(advert.statement(self.terms))
        self.adverts = [advert]
        return advert

    def share(self, me: Member, adverts: Sequence[Advert]) -> dict[str, bytes]:
        """A sealed box for each peer."""
        self._take("share", after="advertise")
        _require(self.adverts[0] in adverts, "its own keys are not among those of the sum")
        for advert in adverts:
            signed = me.roster.has_signed(
                advert.name, advert.statement(self.terms), advert.signature
            )
            _require(signed, f"{advert.name} is not on its roster, or was asked for something else")
            _require(advert.roster == me.roster.fingerprint, f"{advert.name} has another roster")
        self.adverts = sorted(adverts, key=lambda advert: advert.name)
        self._require_enough(advert.name for advert in adverts)
        of_key, of_own = (
            Shamir.split(threshold(adverts), len(adverts), seed, ssss=False)
            for seed in (self.key_seed, self.own_seed)
        )
        boxes, view = {}, _view(self.terms, self.adverts)
        for peer, (_, first), (_, second) in zip(self.adverts, of_key, of_own, strict=True):
            if peer.name == me.name:
                self.held[me.name] = first + second
            else:
                boxes[peer.name] = self._seal(view, me.name, peer.name, peer).encrypt(
                    NONCE, first + second, None
                )
        return boxes

    def require_sum_of(self, fewest: int) -> None:
        """Refuse unless no sum over fewer nodes can be opened, even with one node's help."""
        needed = threshold(self.adverts)
        holds = needed >= fewest and 2 * needed > len(self.adverts) + 1
        _require(holds, f"it is to share the noise with {fewest} nodes, and the sum may have fewer")

    def mask(self, me: Member, terms: bytes, boxes: Mapping[str, bytes], x: np.ndarray) -> None:
        """Mask `x` in place, with the peers that sent a box. `terms` are those that `x` is from."""
        self._take("mask", after="share")
        _require(terms == self.terms, "it was sent other work than it signed for")
        self._require_enough([me.name, *boxes])
        view = _view(self.terms, self.adverts)
        peers = [advert for advert in self.adverts if advert.name in boxes]
        for peer in peers:
            try:
                opened = self._seal(view, peer.name, me.name, peer).decrypt(
                    NONCE, boxes[peer.name], None
                )
            except InvalidTag:
                raise Refusal(f"{peer.name} was told other things about this sum") from None
            self.held[peer.name] = opened
        masks = [_pair_mask(self.key_seed, me.name, peer, view) for peer in peers]
        _add_masks(x, [(_derive(self.own_seed, "own mask", view), 1), *masks])

    def confirm(self, me: Member, survivors: Sequence[str]) -> bytes:
        """Sign the one list of nodes whose sum it will help to unmask."""
        self._take("confirm", after="mask")
        self._require_enough(survivors)
        _require(me.name in survivors, "it is not in the sum")
        _require(set(survivors) <= self.held.keys(), "the sum has a node that it did not mask with")
        # Directions beyond a node's rank get nothing from it, so they are a sum over fewer nodes.
        ranks = [advert.rank for advert in self.adverts if advert.name in survivors]
        if (count := ranks.count(max(ranks))) < me.least:
            raise Refusal(
                f"only {count} nodes in the sum have rank {max(ranks)}; it needs {me.least}"
            )
        self.survivors = sorted(survivors)
        return me.key.sign(self._survivors_statement())

    def reveal(self, me: Member, signatures: Mapping[str, bytes]) -> dict[str, bytes]:
        """For each node, one share: of its b if it is in the sum, and else of its key."""
        self._take("reveal", after="confirm")
        statement = self._survivors_statement()
        for name, signature in signatures.items():
            agrees = name in self.survivors and me.roster.has_signed(name, statement, signature)
            _require(agrees, f"{name} signed another list of the nodes in the sum")
        self._require_enough(signatures)
        return {
            name: shares[SEED_BYTES:] if name in self.survivors else shares[:SEED_BYTES]
            for name, shares in self.held.items()
        }

    def _take(self, step: Literal["share", "mask", "confirm", "reveal"], after: str) -> None:
        _require(self.done == after, f"it was asked to {step} out of turn")
        self.done = step

    def _require_enough(self, names: Iterable[str]) -> None:
        names, needed = list(names), threshold(self.adverts)
        strangers = set(names) - {advert.name for advert in self.adverts}
        _require(not strangers, f"{listing(sorted(strangers))} did not advertise")
        _require(len(set(names)) == len(names), "a node stands twice in the sum")
        _require(len(names) >= needed, f"a sum needs {needed} nodes, and this one has {len(names)}")

    def _seal(self, view: bytes, sender: str, receiver: str, peer: Advert) -> ChaCha20Poly1305:
        shared = _agree(self.box_seed, peer.box_key)
        return ChaCha20Poly1305(_derive(shared, "box", view, sender, receiver))

    def _survivors_statement(self) -> bytes:
        return _statement("survivors", _view(self.terms, self.adverts), *self.survivors)


def threshold(adverts: Sequence[Advert]) -> int:
    """What each policy allows, and a majority, so that only one list can get enough signers."""
    return max(len(adverts) // 2 + 1, *(advert.least for advert in adverts))


def unmask(
    total: np.ndarray,
    terms: bytes,
    adverts: Sequence[Advert],
    survivors: Sequence[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> None:
    """Turn the survivors' masked sum into their sum, in place. `revealed` is by who revealed it."""
    adverts = sorted(adverts, key=lambda advert: advert.name)
    view, masks = _view(terms, adverts), []
    holders = [(n, revealed[a.name]) for n, a in enumerate(adverts, 1) if a.name in revealed]
    holders = holders[: threshold(adverts)]
    for name in holders[0][1]:
        seed = Shamir.combine([(number, shares[name]) for number, shares in holders], ssss=False)
        if name in survivors:
            masks.append((_derive(seed, "own mask", view), -1))
        else:  # what it would have added cancels what the survivors added for it
            masks += [
                _pair_mask(seed, name, peer, view) for peer in adverts if peer.name in survivors
            ]
    _add_masks(total, masks)


def _pair_mask(key_seed: bytes, name: str, peer: Advert, view: bytes) -> tuple[bytes, int]:
    key = _derive(_agree(key_seed, peer.mask_key), "pair mask", view, *sorted((name, peer.name)))
    return key, 1 if name < peer.name else -1


def _add_masks(x: np.ndarray, masks: Sequence[tuple[bytes, int]]) -> None:
    """x += Σ sign·ChaCha20(key), modulo 2⁶⁴."""
    streams = [Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor() for key, _ in masks]
    zeros, buffer = bytes(8 * BLOCK), bytearray(8 * BLOCK)
    drawn = np.frombuffer(buffer, "<i8")
    for start in range(0, len(x), BLOCK):
        block = x[start : start + BLOCK]
        for stream, (_, sign) in zip(streams, masks, strict=True):
            stream.update_into(zeros, buffer)
            (np.add if sign > 0 else np.subtract)(block, drawn[: len(block)], out=block)


def _view(terms: bytes, adverts: Sequence[Advert]) -> bytes:
    """Every derived key hangs on this, so nodes that were told different things share none."""
    return hashlib.sha256(_statement("view", *(a.statement(terms) for a in adverts))).digest()


def _private(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(seed, "key pair"))


def _public(seed: bytes) -> bytes:
    return _private(seed).public_key().public_bytes_raw()


def _agree(seed: bytes, peer_key: bytes) -> bytes:
    return _private(seed).exchange(X25519PublicKey.from_public_bytes(peer_key))


def _derive(secret: bytes, *purpose: str | bytes) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=_statement(*purpose)).derive(secret)


def _statement(*parts: str | bytes) -> bytes:
    texts = [part.hex() if isinstance(part, bytes) else part for part in parts]
    return json.dumps(["subspace-fl masked sum", *texts]).encode()


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)
