"""Requests and replies as bytes: JSON for the values, and safetensors for the arrays.

Each side takes the other's bytes as untrusted. Whatever is not as declared here is a `Refusal`.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import ConfigDict, Field, ValidationError

from subspace_fl import __version__
from subspace_fl.common.errors import Refusal
from subspace_fl.objective import Objective
from subspace_fl.privacy.masking import Advert, Box, Share
from subspace_fl.privacy.roster import MAX_SITES, Key, Name, Signature, Strict
from subspace_fl.transport.messages import Briefing, Reply, Request, Summing

MAX_VALUES_BYTES = 2**20
Model = TypeVar("Model", bound=Strict)
Step = Literal["greet", "work", "advertise", "share", "mask", "confirm", "reveal", "close"]
Number = Annotated[int, Field(ge=0, lt=2**63)]
ROLES = ("train", "evaluate", "reference", "fit")  # of a request's adapters
FEW = Field(max_length=MAX_SITES)


class Packet(NamedTuple):
    values: bytes
    arrays: bytes = b""


class Ask(Strict):
    """From the server."""

    model_config = ConfigDict(allow_inf_nan=False)

    version: str = __version__
    step: Step
    briefing: Briefing
    starting: bool = False  # the greeting is of a new run
    # A `Request`. Its adapters are named by the prefix that their arrays have.
    client: Number = 0
    round: Number = 0
    objective: Objective = Objective()
    train: Literal["train"] | None = None
    evaluate: Literal["train", "evaluate"] | None = None
    reference: Literal["train", "evaluate", "reference"] | None = None
    fit: Literal["fit"] | None = None
    fit_on: Annotated[str, Field(max_length=64)] = ""
    last: bool = False
    summing: Summing | None = None
    # The steps of a masked sum.
    terms: Key | None = None
    least: Annotated[int, Field(ge=0, le=MAX_SITES)] = 0
    adverts: Annotated[list[Advert], FEW] = []
    boxes: Annotated[dict[Name, Box], FEW] = {}
    survivors: Annotated[list[Name], FEW] = []
    signatures: Annotated[dict[Name, Signature], FEW] = {}
    scores: Annotated[dict[str, float], FEW] = {}  # at the close: the result, on everyone's rows


class About(Strict):
    """A node's greeting. It says nothing of its rows."""

    name: Name
    rank: int
    roster: Annotated[str, Field(pattern=r"^[A-Z2-7 ]{39}$")]
    least: int
    majority: int
    allows_unmasked: bool
    runs_submitted_code: bool


class Answer(Strict):
    """From a client."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # the screening names them

    version: str = __version__
    failure: str = ""
    fatal: bool = False  # it would change the experiment
    about: About | None = None
    metrics: dict[str, float] = {}
    sums: dict[str, int | float] = {}
    advert: Advert | None = None
    boxes: Annotated[dict[Name, Box], FEW] = {}
    signature: Signature | None = None
    shares: Annotated[dict[Name, Share], FEW] = {}


class _Versioned(Strict):
    model_config = ConfigDict(extra="ignore")

    version: Annotated[str, Field(pattern=r"^[\w.+]{1,30}$")]


def pack(message: Ask | Answer, arrays: bytes = b"") -> Packet:
    message.version = __version__  # marks it as set
    return Packet(message.model_dump_json(exclude_unset=True).encode(), arrays)


def read(kind: type[Model], packet: Packet) -> Model:
    if len(packet.values) > MAX_VALUES_BYTES:
        raise Refusal(f"a message's values take over {MAX_VALUES_BYTES:,} bytes")
    try:
        theirs = _Versioned.model_validate_json(packet.values).version
        if theirs.split(".")[:2] != __version__.split(".")[:2]:
            raise Refusal(f"subspace-fl {theirs} and {__version__} cannot work together")
        return kind.model_validate_json(packet.values)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))[:80]
        raise Refusal(f"a message is malformed at {where!r}") from None


class Packer:
    """Packs one exchange's requests, most of which share their arrays."""

    def __init__(self, briefing: Briefing) -> None:
        self._briefing = briefing
        self._arrays: dict[tuple[int, ...], bytes] = {}

    def ask(self, request: Request, step: Step = "work", **more: Any) -> tuple[Ask, bytes]:
        adapters = {role: getattr(request, role) for role in ROLES}
        prefixes = {  # an adapter that has two roles travels once
            role: adapter and next(first for first in ROLES if adapters[first] is adapter)
            for role, adapter in adapters.items()
        }
        if (key := tuple(map(id, adapters.values()))) not in self._arrays:
            sent = filter(None, dict.fromkeys(prefixes.values()))
            named = {f"{p}/{name}": t for p in sent for name, t in adapters[p].items()}
            self._arrays[key] = dump_arrays(named)
        fields: dict[str, Any] = vars(request) | prefixes | more
        return Ask(step=step, briefing=self._briefing, **fields), self._arrays[key]


def terms_of(ask: Ask, arrays: bytes) -> bytes:
    """A hash of all that the nodes of one sum must have been asked alike."""
    digest = hashlib.sha256(ask.model_dump_json(exclude={"boxes", "client", "version"}).encode())
    digest.update(arrays)
    return digest.digest()


def read_request(ask: Ask, arrays: bytes) -> Request:
    adapters: dict[str | None, Any] = {}
    for key, tensor in load_arrays(arrays).items():
        prefix, _, name = key.partition("/")
        adapters.setdefault(prefix, {})[name] = tensor
    if adapters.keys() != {getattr(ask, role) for role in ROLES} - {None}:
        raise Refusal("a request's arrays are not those that it names")
    named: dict[str, Any] = {role: adapters.get(getattr(ask, role)) for role in ROLES}
    return Request(
        ask.client,
        ask.round,
        objective=ask.objective,
        last=ask.last,
        summing=ask.summing,
        fit_on=ask.fit_on,
        **named,
    )


def pack_reply(reply: Reply) -> Packet:
    if reply.vector is not None:
        return pack(Answer(), reply.vector.astype("<i8", copy=False).tobytes())
    return pack(Answer(metrics=reply.metrics, sums=reply.sums), dump_arrays(reply.trained))


def read_reply(answer: Answer, arrays: bytes, request: Request) -> Reply:
    """The server's screening judges the values."""
    try:
        if answer.failure:
            return Reply(failure=answer.failure)
        if request.summing:
            return Reply(vector=np.frombuffer(arrays, "<i8", len(arrays) // 8))
        return Reply(load_arrays(arrays), answer.metrics, answer.sums)
    except Refusal as error:
        return Reply(failure=str(error))


def read_answer(packet: Packet) -> Answer:
    """Whatever a node sent, with any failure as one printable line."""
    try:
        answer = read(Answer, packet)
    except Refusal as error:
        answer = Answer(failure=str(error))
    answer.failure = "".join(char if char.isprintable() else " " for char in answer.failure[-500:])
    return answer


def dump_arrays(tensors: Mapping[str, Any]) -> bytes:
    from safetensors.numpy import save

    return (
        save({name: tensor.contiguous().numpy() for name, tensor in tensors.items()})
        if tensors
        else b""
    )


def load_arrays(content: bytes) -> dict[str, Any]:
    import torch
    from safetensors import SafetensorError, deserialize

    try:
        parts = dict(sorted(deserialize(content))) if content else {}  # its own order is random
    except SafetensorError:
        raise Refusal("a message's arrays cannot be read") from None
    if any(part["dtype"] != "F32" or not part["data"] for part in parts.values()):
        raise Refusal("a message has an array that is empty, or not of float32")
    return {
        n: torch.frombuffer(p["data"], dtype=torch.float32).view(p["shape"])
        for n, p in parts.items()
    }
