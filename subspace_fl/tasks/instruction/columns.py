"""A chat from a row: a column of messages, or a prompt and a response."""

from collections.abc import Callable, Sequence
from typing import Any

from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Reading
from subspace_fl.tasks.base import Fit, Parser
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.instruction import messages
from subspace_fl.tasks.instruction.messages import Conversation, Turn

# The usual names, best first.
MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "input")
CONTEXTS = ("context", "input")
RESPONSES = ("response", "output", "completion", "answer")
SYSTEMS = ("system", "system_prompt")
BAD_RATINGS, GOOD_RATINGS = {"false", "0", "-1", "no", "bad"}, {"true", "1", "yes", "good"}


def fit(header: Header, reading: Reading) -> Fit:
    if reading.messages_column or reading.response_column:
        return Fit.NAMED
    has_answers = {*MESSAGES, *RESPONSES} & set(header.normal)
    return Fit.LIKELY if has_answers and not (reading.label_column or reading.labels) else Fit.NO


def parser(header: Header, reading: Reading, *, labelled: bool, chats: bool = False) -> Parser:
    by_columns = reading.text_column or reading.response_column
    chat = header.find("messages-column", reading.messages_column, () if by_columns else MESSAGES)
    response = prompt = reasoning = None
    if chat is None:
        if labelled:
            response = header.require("response-column", reading.response_column, RESPONSES)
            reasoning = header.find("reasoning", "", ("reasoning_content",))
        usual = PROMPTS if labelled else (*PROMPTS, "text")
        prompt = header.require("text-column", reading.text_column, usual)
    ask = prompt_reader(header, reading, prompt, chats=chats)
    if labelled and "label" in header.normal and header.normal.index("label") not in header.used:
        header.checks[header.normal.index("label")] = _check_unrated

    def parse(row: Sequence[Any]) -> Conversation:
        turns, tools = ask(row, [] if chat is None else messages.turns(row[chat]))
        if response is not None:
            turns.append(Turn(role="assistant", content=header.text(row, response)))
            if thought := header.text(row, reasoning, required=False).strip():
                turns[-1]["reasoning_content"] = thought
        return Conversation(messages.up_to_answer(turns, answered=labelled), tools)

    return parse


def prompt_reader(
    header: Header, reading: Reading, prompt: int | None, *, chats: bool
) -> Callable[[Sequence[Any], list[Turn]], Conversation]:
    """Reads a row's system prompt, history and tools, around these turns or else its prompt.

    With `chats`, a prompt may be a list of messages.
    """
    context = None
    if prompt is not None:
        context = header.find("context-column", reading.context_column, CONTEXTS)
    system = header.find("system prompt", "", SYSTEMS)
    history = header.find("earlier turns", "", ("history",))
    tools = header.find("tools", "", ("tools", "functions"))

    def read(row: Sequence[Any], turns: list[Turn]) -> Conversation:
        if chats and not turns and prompt is not None and messages.is_chat(row[prompt]):
            turns = messages.turns(row[prompt])
        if not turns and prompt is not None:
            parts = header.text(row, prompt), header.text(row, context, required=False)
            turns = [Turn(role="user", content="\n\n".join(p for p in parts if p.strip()))]
        turns = messages.history(None if history is None else row[history]) + turns
        turns = messages.with_system(header.text(row, system, required=False), turns)
        return Conversation(turns, messages.tools(None if tools is None else row[tools]))

    return read


def _check_unrated(name: str, cells: list[Any]) -> None:
    """Refuse answers that come with a verdict, since the bad ones would be taught too."""
    found = {str(cell).strip().casefold().removesuffix(".0") for cell in cells} - {"", "none"}
    if found & BAD_RATINGS and found <= BAD_RATINGS | GOOD_RATINGS:
        raise DataError(
            f"{name!r} rates each answer as good or bad, and instruction tuning would teach the "
            "bad ones too. Keep only the good rows, or rename the column if it is no rating. To "
            "learn the rating, set task='classification' and the text's columns."
        )
