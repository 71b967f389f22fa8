"""A chat template, seen as the prompt that a model is served and the text that must follow it.

Many templates write a finished chat otherwise than they prompt for it. So the prompt is always the
template's own for generation, and only the answer is taken from the finished chat.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from subspace_fl.common.errors import DataError
from subspace_fl.tasks.instruction.messages import Turn

# For tokenizers that have no chat template. It is saved with the adapter and with an export.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)
MARK = "\u2063"  # invisible, and in no template
PIECE = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)  # a tag, a word or one other character
QUESTION, ANSWER = Turn(role="user", content="question"), Turn(role="assistant", content=MARK)
Tools = Sequence[dict[str, Any]]


class ChatFormat:
    def __init__(self, tokenizer: Any, base_stop_ids: Sequence[int] = ()) -> None:
        self._tokenizer, self._base_stop_ids = tokenizer, base_stop_ids

    def prompt(self, turns: Sequence[Turn], tools: Tools = ()) -> str:
        text = self._render(turns, tools, prompt=True)
        for name, part in _prompt_parts(turns):
            _require(text, name, part)
        if tools and text == self._render(turns, (), prompt=True):
            raise DataError("the model's chat template has no place for tools")
        return text

    def answer(self, prompt: str, turns: Sequence[Turn], tools: Tools = ()) -> str:
        """What the model is to write after `prompt`: the last turn, and a token that stops it."""
        text = self._after(prompt, turns, tools)
        for name, part in _answer_parts(turns[-1]):
            _require(text, name, part)
        if self._closing and text.endswith(self._closing):
            return text.removesuffix(self._closing) + self._end
        stops = tuple(self._tokenizer.convert_ids_to_tokens(self.stop_ids))
        return text.rstrip() if text.rstrip().endswith(stops) else text + self._end

    @cached_property
    def stop_ids(self) -> list[int]:
        """The base model's, and the template's end-of-turn token where that is another."""
        closer = [self._tokenizer.convert_tokens_to_ids(self._closer)] if self._closer else []
        return sorted({self._tokenizer.eos_token_id, *self._base_stop_ids, *closer})

    @property
    def lead_in(self) -> str:
        """What the template has a model write before a plain answer, such as an empty thought."""
        return self._sample.partition(MARK)[0]

    @cached_property
    def _sample(self) -> str:
        return self._after(self.prompt([QUESTION]), [QUESTION, ANSWER], ())

    @property
    def _closing(self) -> str:
        return self._sample.rpartition(MARK)[2]

    @cached_property
    def _closer(self) -> str:
        """The first added token after an answer, unless it ends a thought as well."""
        thinking = self._render([QUESTION, ANSWER | {"reasoning_content": "a thought"}], ())
        after_thought = thinking.partition("a thought")[2].partition(MARK)[0]
        added = self._tokenizer.added_tokens_decoder
        ids = self._tokenizer.encode(self._closing, add_special_tokens=False)
        tokens = [added[token].content for token in ids if token in added]
        return next((token for token in tokens if token.strip() and token not in after_thought), "")

    @property
    def _end(self) -> str:
        if not self._closer:
            return self._tokenizer.eos_token
        return self._closing.partition(self._closer)[0] + self._closer

    def _after(self, prompt: str, turns: Sequence[Turn], tools: Tools) -> str:
        whole = self._render(turns, tools)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        # The two differ. Whatever stands before the end of the last prompt is beside the point.
        *earlier, last, answer = turns
        marked = [*earlier, last | {"content": last["content"] + MARK}]
        asked = PIECE.findall(self._render(marked, tools, prompt=True).rpartition(MARK)[2])
        written = self._render([*marked, answer], tools)
        marks_before = sum(turn["content"].count(MARK) for turn in marked)
        pieces = PIECE.findall(written.split(MARK, marks_before)[-1])
        shared = len(commonprefix([asked, pieces]))
        text = "".join(pieces[shared:])
        if "".join(asked[shared:]).strip() and answer.get("reasoning_content"):
            raise DataError("the model's chat template prompts with no place for reasoning_content")
        if prompt.rstrip().endswith("<think>") and "</think>" not in text:
            return f"</think>\n\n{text}"
        return text

    def _render(self, turns: Sequence[Any], tools: Tools, *, prompt: bool = False) -> str:
        # Templates know reasoning under one of three names.
        messages = [
            turn | dict.fromkeys(("reasoning", "thinking"), turn["reasoning_content"])
            if "reasoning_content" in turn
            else turn
            for turn in turns
        ]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(f"the model's chat template refuses it: {error}") from error


def _prompt_parts(turns: Sequence[Turn]) -> Iterator[tuple[str, str]]:
    """Earlier reasoning is not among them: most templates drop it on purpose."""
    for turn in turns:
        if turn["role"] == "assistant":
            yield from _call_parts(turn)
        else:
            yield f"a {turn['role']} message", turn["content"]


def _answer_parts(turn: Turn) -> Iterator[tuple[str, str]]:
    yield from _call_parts(turn)
    yield "reasoning_content", turn.get("reasoning_content", "")
    beside = " beside tool_calls" if "tool_calls" in turn else ", such as a <think> block"
    yield f"some of an answer's text{beside}", turn["content"]


def _call_parts(turn: Turn) -> Iterator[tuple[str, str]]:
    for call in turn.get("tool_calls", ()):
        function = call.get("function")
        yield "tool_calls", str(function.get("name", "")) if isinstance(function, dict) else ""


def _require(text: str, name: str, part: str) -> None:
    """Templates may trim, quote or escape a part, so it is enough that its words are there."""
    if part.strip() not in text and not all(word in text for word in set(re.findall(r"\w+", part))):
        raise DataError(f"the model's chat template has no place for {name}")
