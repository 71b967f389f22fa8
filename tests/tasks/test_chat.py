"""A model is served the tokens that it was trained on, whatever its chat template.

The templates are written for these tests. Each has one habit that some published template has.
"""

import json

import numpy as np
import pytest
import tiny
import transformers
from parts import read

from subspace_fl.common.errors import UserError
from subspace_fl.tasks.instruction import Instruction
from subspace_fl.tasks.instruction.messages import Conversation


def template(body="{{ m.content }}", end="<|end|>", opening="", first=""):
    return (
        first + "{% for m in messages %}<|start|>{{ m.role }}\n" + body + end + "{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n" + opening + "{% endif %}"
    )


LAST = "{% if loop.last and m.role == 'assistant' %}"
THINKING = LAST + "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
CALLING = "{{ m.content }}{% for c in m.tool_calls or () %}{{ c.function | tojson }}{% endfor %}"
# name: (the template, what follows the prompt for the answer "red")
TEMPLATES = {
    "regular": (template(), "red<|end|>"),
    "empty thought in the last turn": (template(THINKING), "<think></think>red<|end|>"),
    "the prompt opens the thought": (template(THINKING, opening="<think>"), "</think>red<|end|>"),
    "only the prompt has a thought": (template(opening="<think>\n"), "</think>\n\nred<|end|>"),
    "only the prompt skips the thought": (template(opening="<think></think>"), "red<|end|>"),
    "the prompt ends in a space": (template().replace("\n", ": "), "red<|end|>"),
    "the last turn ends otherwise": (
        template(end=LAST + "</s>{% else %}<|end|>{% endif %}"),
        "red</s>",
    ),
    "nothing ends a turn": (template(end=""), "red</s>"),
    "words end a turn": (template(end=" OVER "), "red</s>"),
    "the system prompt moves to a last question": (
        template(
            "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
            "{{ messages[0].content }} {% endif %}{{ m.content if m.role != 'system' }}"
        ),
        "red<|end|>",
    ),
}


def task_with(chat_template, max_length=500):
    tokenizer = tiny.tokenizer("llama")
    tokenizer.chat_template = chat_template
    return Instruction(tokenizer, max_length, causal=True)


def exchanges(example):
    """(the tokens before, the tokens in the loss) for each stretch of the loss."""
    for ids, marks in zip(example.ids, example.marks, strict=True):
        edges = np.flatnonzero(np.diff(marks.astype(int), prepend=0, append=0))
        yield from ((ids[:start].tolist(), ids[start:end]) for start, end in edges.reshape(-1, 2))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_is_trained_after_the_prompt_that_transformers_serves(name):
    task, written = task_with(TEMPLATES[name][0]), TEMPLATES[name][1]
    turns = [said("system", "be brief"), *[said("user", "cat"), said("assistant", "red")] * 3]
    (example,) = task.encode([Conversation(turns)])
    assert (len(example.ids) == 1) >= (name == "regular")
    for end, (prompt, answer) in zip((2, 4, 6), exchanges(example), strict=True):
        served = task.tokenizer.apply_chat_template(turns[:end], add_generation_prompt=True)
        assert prompt == served["input_ids"]
        assert prompt == task.encode_prompt(Conversation(turns[:end])).ids[0].tolist()
        assert task.tokenizer.decode(answer) == written and answer[-1] in task.chat.stop_ids
        assert task.decode_answer(answer.tolist()) == "red"


CALL = {"id": "1", "type": "function", "function": {"name": "paint", "arguments": '{"n": 2}'}}
ASK, ANSWER = said("user", "cat"), said("assistant", "red")
RICH = template(THINKING.replace("{{ m.content }}", CALLING), first="{{ tools or '' }}")
# name: (a row, what its first prompt holds, what is in the loss)
PARTS = {
    "system": ({"system": "In French.", "messages": [ASK, ANSWER]}, "In French.", ["red"]),
    "history": (
        {"instruction": "cat", "output": "red", "history": [["dog", "blue"]]},
        "dog",
        ["blue", "red"],
    ),
    "weight": ({"messages": [ASK, said("gpt", "WRONG", weight=0), ASK, ANSWER]}, "WRONG", ["red"]),
    "content lists": (
        {
            "messages": [
                said(m["role"], [{"type": "text", "text": m["content"]}]) for m in (ASK, ANSWER)
            ]
        },
        "cat",
        ["red"],
    ),
    "reasoning_content": (
        {"messages": [ASK, ANSWER | {"reasoning_content": "Hmm."}]},
        "cat",
        ["<think>Hmm.</think>red"],
    ),
    "tool_calls": (
        {"messages": [ASK, said("assistant", None, tool_calls=[CALL]), said("tool", "ok"), ANSWER]},
        "cat",
        ['{"name": "paint", "arguments": {"n": 2}}', "red"],
    ),
    "tools": ({"messages": [ASK, ANSWER], "tools": [{"name": "paint"}]}, "paint", ["red"]),
}


@pytest.mark.parametrize("name", PARTS)
def test_every_part_of_a_row_is_used(written, name):
    (row, in_prompt, answers), task = PARTS[name], task_with(RICH)
    found = list(exchanges(task.encode(read(written([row])))[0]))
    assert in_prompt in task.tokenizer.decode(found[0][0])
    assert [task.decode_answer(answer.tolist()) for _, answer in found] == answers


@pytest.mark.parametrize(
    ("chat_template", "row", "name"),
    [
        *(
            (template(), PARTS[name][0], name)
            for name in ("reasoning_content", "tool_calls", "tools")
        ),
        (template("{{ m.content if m.role != 'system' }}"), PARTS["system"][0], "a system message"),
        (template(THINKING, opening="<think></think>"), PARTS["reasoning_content"][0], "reasoning"),
        (
            template("{{ m.content.split('</think>')[-1] }}"),
            {"messages": [ASK, said("assistant", "<think>Hmm.</think>red")]},
            "<think> block",
        ),
        (RICH, {"messages": [said("user", [{"type": "image_url"}]), ANSWER]}, "'image_url'"),
        (RICH, {"messages": [ASK, ANSWER | {"weight": 0.5}]}, "weight 0.5"),
        (RICH, {"messages": [ASK, ANSWER] * 5001}, "the limit is 10,000"),
    ],
    ids=range(9),
)
def test_what_cannot_be_carried_is_refused_by_name(written, chat_template, row, name):
    with pytest.raises(UserError, match=name):
        task_with(chat_template).encode(read(written([row])))


def test_the_work_on_a_chat_ends_where_its_tokens_do(monkeypatch):
    task, rendered = task_with(template(), max_length=64), []
    render = task.tokenizer.apply_chat_template
    monkeypatch.setattr(
        task.tokenizer, "apply_chat_template", lambda m, **k: rendered.extend(m) or render(m, **k)
    )
    (example,) = task.encode([Conversation([ASK, ANSWER] * 2500)])
    assert example.truncated and len(example.ids[0]) == 64 and len(rendered) < 200


@pytest.mark.parametrize("name", ["the prompt ends in a space", "empty thought in the last turn"])
def test_a_trained_model_answers_in_predict_and_in_the_export(
    run, command, written, tmp_path, name
):
    base = tiny.save_model("llama", tmp_path / "base")
    task_with(TEMPLATES[name][0]).tokenizer.save_pretrained(base)
    generation = {"eos_token_id": [2, 5], "temperature": 0.6, "top_p": 0.9}  # without do_sample
    (tmp_path / "base/generation_config.json").write_text(json.dumps(generation))
    chats = [[said("user", row["text"]), ANSWER] * 2 for row in tiny.rows("classification", 40, 0)]
    data = written([{"system": "small", "messages": chat} for chat in chats])
    keys = {"learning_rate": 1e-2, "rank": 8, "local_epochs": 25, "num_clients": 1, "averaging": 0}
    folder = run("instruction", model=base, data=data, eval_data="", num_server_rounds=1, **keys)
    (tmp_path / "base/chat_template.jinja").write_text("changed since")

    ours = json.loads(command("predict", folder.path, "the old cat", "--system", "small"))
    assert ours == {"response": "red"}
    samples = json.loads((folder.path / "generations.json").read_text())
    assert {(sample["reference"], sample["after"]) for sample in samples} == {("red", "red")}
    command("export", folder.path, tmp_path / "model")
    chat = transformers.pipeline("text-generation", str(tmp_path / "model"), device="cpu")
    assert chat.model.generation_config.eos_token_id == [2, 4, 5]
    (theirs,) = chat([said("system", "small"), said("user", "the old cat")], do_sample=False)
    assert theirs["generated_text"][-1]["content"] == TEMPLATES[name][1].removesuffix("<|end|>")
