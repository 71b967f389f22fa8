"""A node's connection to the SuperLink, on Flower's own client but without `flower-supernode`.

That program fetches each run's bundle and starts it. This only takes messages and sends replies.
None of the Flower names here is public, so they stand in no other file.
"""

import ssl
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import (
    inflate_object_from_contents,
    pull_objects,
    push_objects,
)
from flwr.supercore.run import RunNotRunningException
from flwr.supernode import fleet_http_connection

from subspace_fl.common.console import log
from subspace_fl.common.errors import Refusal, UserError
from subspace_fl.transport import envelope
from subspace_fl.transport.wire import Packet

BUSY_POLL_SECONDS, IDLE_POLL_SECONDS, IDLE_AFTER_SECONDS = 0.1, 1.0, 60.0
RETRY_SECONDS = 5.0
TURNED_AWAY_SECONDS = 120.0  # after a crash, the SuperLink takes a node for online for a minute
CLOCK_AHEAD, CLOCK_BEHIND = 4.0, 290.0  # the SuperLink allows 5 s and 305 s
RECORD_KINDS = (b"Message ", b"RecordDict ", b"ConfigRecord ")  # an array can inflate to any size
# From a packet, or from why there is none, and the seconds that are left: the packet to send back.
Handler = Callable[[Packet | Refusal, float], Packet]


class _TurnedAwayError(Exception):
    pass


def serve(address: str, authority: Path, key: Path, most_bytes: float, handle: Handler) -> None:
    """Answer the server's messages until this process is stopped."""
    private: Any = load_ssh_private_key(key.read_bytes(), None)
    keys, first_turned_away = (private, private.public_key()), None
    while True:
        _check_clock(address, authority)
        try:
            with (
                mock.patch.object(fleet_http_connection, "flwr_exit", _turned_away),
                fleet_http_connection.http_request_response(
                    address, False, str(authority), keys
                ) as calls,
            ):
                log.info("Connected to %s.", address)
                first_turned_away = None
                _poll(calls, most_bytes, handle)
        except _TurnedAwayError as error:
            first_turned_away = first_turned_away or time.monotonic()
            if time.monotonic() > first_turned_away + TURNED_AWAY_SECONDS:
                raise UserError(
                    f"{address} turns this node away: {error} Is it admitted?"
                ) from None
            log.warning("Turned away; trying again. %s", error)
        except KeyboardInterrupt as stop:
            # On a 401, Flower interrupts its own process.
            _check_clock(address, authority)
            if isinstance(stop.__context__, httpx.HTTPStatusError):
                raise UserError(
                    f"{address} does not know this node's key. Is it admitted?"
                ) from None
            raise
        time.sleep(RETRY_SECONDS)


def _poll(calls: tuple[Any, ...], most_bytes: float, handle: Handler) -> None:
    _, receive, send, _, _, pull, push, confirm = calls  # the two left out fetch a run's bundle
    last_message = 0.0
    while True:
        try:
            if (received := receive()) is None:
                idle = time.monotonic() > last_message + IDLE_AFTER_SECONDS
                time.sleep(IDLE_POLL_SECONDS if idle else BUSY_POLL_SECONDS)
                continue
            message, tree = received
            about = message.metadata
            try:
                packet: Packet | Refusal = _pull(tree, partial(pull, about.run_id), most_bytes)
            except Refusal as refusal:
                packet = refusal
            confirm(about.run_id, about.message_id)
            answer = handle(packet, about.ttl)
            if time.time() < about.created_at + about.ttl:
                _push(Message(envelope.wrap(answer), reply_to=message), send, push)
        except RunNotRunningException:
            log.info("The run has ended.")
            time.sleep(IDLE_POLL_SECONDS)
        last_message = time.monotonic()


def _pull(tree: Any, pull: Callable[[str], bytes], most_bytes: float) -> Packet:
    sizes: list[int] = []

    def pull_within_limit(key: str) -> bytes:
        sizes.append(len(content := pull(key)))
        if sum(sizes) > most_bytes:
            raise Refusal(
                f"a message takes over the {most_bytes:,.0f} bytes that its policy allows"
            )
        if not content.startswith(RECORD_KINDS):
            raise Refusal("a message is not one of subspace-fl 0.3 or later")
        return content

    keys = list(dict.fromkeys(part.object_id for part in iterate_object_tree(tree)))
    contents = pull_objects(keys, pull_within_limit, initial_backoff=BUSY_POLL_SECONDS)
    try:
        whole: Any = inflate_object_from_contents(tree.object_id, contents)
        return envelope.unwrap(whole.content, most_bytes)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Refusal("a message cannot be read") from None


def _push(reply: Message, send: Any, push: Any) -> None:
    with no_object_id_recompute():
        reply.metadata.__dict__["_message_id"] = reply.object_id
        objects = get_all_nested_objects(reply)
        wanted, session = send(reply, get_object_tree(reply), 0.0)  # its time would tell its size
        push_objects(
            objects, partial(push, reply.metadata.run_id, session), object_ids_to_push=wanted
        )


def _turned_away(code: int, message: str) -> None:
    raise _TurnedAwayError(message.rpartition("\n")[2])


def _check_clock(address: str, authority: Path) -> None:
    """Flower signs the time into each call. The proxy tells the server's as it refuses a route."""
    try:
        response = httpx.get(
            f"https://{address}/", verify=ssl.create_default_context(cafile=authority)
        )
    except httpx.HTTPError as error:
        if "CERTIFICATE" in str(error):
            raise UserError(f"The certificate of {address} is not valid: {error}") from None
        return  # Flower's client waits for the server
    if "date" in response.headers:
        ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp() - 0.5
        if not -CLOCK_BEHIND < ahead < CLOCK_AHEAD:
            side = "ahead of" if ahead > 0 else "behind"
            raise UserError(
                f"This machine's clock is {abs(ahead):.0f} s {side} the server's, which therefore "
                "refuses it. Set both clocks, with NTP for example."
            )
