"""Who belongs to a federation: each site's name, and the key that it signs with."""

import base64
import hashlib
import json
import textwrap
from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_SITES = 100
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$"  # no two of them look alike
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Key = Annotated[bytes, Field(min_length=32, max_length=32)]
Signature = Annotated[bytes, Field(min_length=64, max_length=64)]


class Strict(BaseModel):
    """For whatever comes from another machine."""

    model_config = ConfigDict(extra="forbid", ser_json_bytes="hex", val_json_bytes="hex")


class Roster(Strict):
    sites: Annotated[dict[Name, Key], Field(max_length=MAX_SITES)] = {}

    @model_validator(mode="after")
    def _each_site_is_its_own(self) -> Self:
        names, keys = set(map(str.casefold, self.sites)), set(self.sites.values())
        if not len(names) == len(keys) == len(self.sites):
            raise ValueError("two sites have one name or one key")
        return self

    @property
    def majority(self) -> int:
        return max(2, len(self.sites) // 2 + 1)

    @property
    def fingerprint(self) -> str:
        """160 bits, so that a server cannot make two rosters with the same one."""
        entries = sorted((name, key.hex()) for name, key in self.sites.items())
        digest = hashlib.sha256(json.dumps(entries).encode()).digest()
        return " ".join(textwrap.wrap(base64.b32encode(digest[:20]).decode(), 4))

    def has_signed(self, name: str, statement: bytes, signature: bytes) -> bool:
        try:
            Ed25519PublicKey.from_public_bytes(self.sites[name]).verify(signature, statement)
        except (KeyError, InvalidSignature):
            return False
        return True
