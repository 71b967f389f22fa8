"""Reading a chat, as OpenAI, ShareGPT and Alpaca write it, into the turns that templates take."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from subspace_fl.common.errors import DataError, listing
from subspace_fl.tasks.base import cells

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
MAX_MESSAGES = 10_000
WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
REASONING = ("reasoning_content", "reasoning", "thinking")


class Turn(TypedDict):
    """A message in the form that Transformers' chat templates take."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[int]  # 0: an answer that is context, and is not trained on


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: Sequence[dict[str, Any]] = ()

    def inputs(self) -> list[str]:
        return [turn["content"] for turn in self.turns if turn["role"] != "assistant"]

    def as_columns(self) -> dict[str, Any]:
        return {"messages": self.turns, "tools": self.tools}


def is_chat(value: Any) -> bool:
    """Whether a cell that may be a text holds messages."""
    written = isinstance(value, str) and WRITTEN_CHAT.match(value)
    return isinstance(value, list | tuple) or bool(written)


def turns(value: Any) -> list[Turn]:
    messages = cells.structure(value, "the messages")
    if len(messages) > MAX_MESSAGES:
        raise DataError(f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    return [turn for turn in map(_turn, messages) if turn["content"] or turn["role"] != "system"]


def history(value: Any) -> list[Turn]:
    """Alpaca's earlier turns: a list of [prompt, answer], or of messages."""
    messages = []
    for entry in _optional_list(value, "the history"):
        if isinstance(entry, list | tuple) and len(entry) == 2:
            messages += [
                {"role": "user", "content": entry[0]},
                {"role": "gpt", "content": entry[1]},
            ]
        else:
            messages.append(entry)
    return turns(messages)


def tools(value: Any) -> Sequence[dict[str, Any]]:
    return tuple(_function(tool, "a tool") for tool in _optional_list(value, "the tools"))


def with_system(system: str, chat: list[Turn]) -> list[Turn]:
    if not system.strip():
        return chat
    if chat and chat[0]["role"] == "system":
        own, chat = chat[0]["content"], chat[1:]
        system = system if own.strip() == system.strip() else f"{system}\n\n{own}"
    return [Turn(role="system", content=system), *chat]


def up_to_answer(chat: list[Turn], *, answered: bool) -> list[Turn]:
    """The chat up to its last answer to train on or, without `answered`, up to its last prompt."""

    def is_end(turn: Turn) -> bool:
        is_answer = turn["role"] == "assistant"
        return is_answer and turn.get("weight") != 0 if answered else not is_answer

    while chat and not is_end(chat[-1]):
        chat.pop()
    if not chat or chat[0]["role"] == "assistant":
        answer = " and then an assistant's answer whose weight is not 0"
        raise DataError("its messages need a prompt" + answer * answered)
    return chat


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise DataError("each message must be an object with a role and a content")
    given = {key: value for key, value in message.items() if value is not None}  # Parquet's nulls
    role = str(given.get("role", given.get("from"))).strip().lower()
    if role not in ROLES:
        raise DataError(f"a message has the role {role!r}, not one of {listing(ROLES)}")
    calls = given.get("tool_calls") or filter(None, [given.get("function_call")])
    calls = [_function(call, "a tool call") for call in calls]
    content = given.get("content", given.get("value"))
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    may_be_empty = bool(calls) or ROLES[role] in ("system", "tool")
    turn = Turn(role=ROLES[role], content=cells.text(content, "content", required=not may_be_empty))
    if calls:
        turn["tool_calls"] = calls
    if reasoning := next(filter(None, map(given.get, REASONING)), ""):
        turn["reasoning_content"] = cells.text(reasoning, "reasoning_content", required=False)
    if "tool_call_id" in given:
        turn["tool_call_id"] = cells.text(given["tool_call_id"], "tool_call_id", required=False)
    if "name" in given:
        turn["name"] = cells.text(given["name"], "name", required=False)
    if given.get("weight", 1) not in (0, 1):
        raise DataError(f"a message has the weight {given['weight']!r}, which must be 0 or 1")
    if given.get("weight") == 0:
        turn["weight"] = 0
    return turn


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") not in ("text", "input_text", "output_text"):
        raise DataError(f"a message has a part of type {part.get('type')!r}; only text is read")
    return cells.text(part.get("text") if isinstance(part, dict) else part, "text", required=False)


def _function(value: Any, name: str) -> dict[str, Any]:
    """{"type": "function", "function": {...}}, with a call's arguments as an object."""
    if not isinstance(value, dict):
        raise DataError(f"{name} must be an object")
    whole = json.loads(cells.text(json.dumps(value, ensure_ascii=False, default=str), name))
    if "name" in whole and not whole.get("function"):
        whole = {"type": "function", "function": whole}
    function = whole.get("function")
    if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
        try:
            function["arguments"] = json.loads(arguments or "{}")
        except ValueError:
            raise DataError(f"the arguments of {name} are not JSON") from None
    return whole


def _optional_list(value: Any, name: str) -> Any:
    is_empty = value is None or (isinstance(value, str) and not value.strip())
    return [] if is_empty else cells.structure(value, name)
