"""The two files that pass between the server's owner and an operator. Neither is secret."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, ValidationError

from subspace_fl.common.errors import UserError
from subspace_fl.privacy.roster import Key, Name, Strict

Paper = TypeVar("Paper", bound=Strict)


class Invitation(Strict):
    server: Annotated[str, Field(pattern=r"^[A-Za-z0-9.-]+:\d{1,5}$")]
    authority: Annotated[str, Field(pattern=r"^-----BEGIN CERTIFICATE-----\n")]


class Card(Strict):
    """A site's public keys."""

    name: Name
    signing_key: Key
    connection_key: Annotated[str, Field(pattern=r"^ecdsa-sha2-nistp384 [\w+/=]+$")]


def read_paper(kind: type[Paper], file: Path) -> Paper:
    try:
        return kind.model_validate_json(file.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        problem, what = error.errors()[0], kind.__name__.lower().lstrip("_")
        where = "".join(f"{part}: " for part in problem["loc"])
        raise UserError(f"{file} is no {what}: {where}{problem['msg']}.") from None


def write_private_folder(folder: Path, contents: Mapping[str, str | bytes]) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and may hold keys. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    for name, content in contents.items():
        mode = 0o700 if name.endswith(".sh") else 0o600  # from its first byte on
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
