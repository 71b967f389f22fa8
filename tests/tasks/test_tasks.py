"""What each task feeds the model, and its loss against Transformers' own."""

import pytest
import tiny
import torch
from parts import loaded_model, prepare
from transformers import AutoModelForCausalLM

from subspace_fl.config.keys import Schedule
from subspace_fl.model.lora import LoraModel
from subspace_fl.tasks import base
from subspace_fl.tasks.base.texts import LabelledText
from subspace_fl.tasks.classification import Classification
from subspace_fl.tasks.instruction import Instruction
from subspace_fl.tasks.instruction.messages import Conversation
from subspace_fl.tasks.instruction.template import PLAIN_TEMPLATE
from subspace_fl.tasks.multiple_choice import MultipleChoice, Question
from subspace_fl.training import loop, scoring


def chat(*contents):
    roles = ("user", "assistant")
    return Conversation(
        [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
    )


def with_template(family):
    tokenizer = tiny.tokenizer(family)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return tokenizer


def scored_text(task, example, index=0):
    return task.tokenizer.decode(example.ids[index][example.marks[index] > 0])


@pytest.mark.parametrize(("family", "end"), [("llama", "<|end|>"), ("gpt2", "</s>")])
def test_loss_is_on_each_answer_and_its_end_token(family, end):
    task = Instruction(with_template(family), 500, causal=True)
    (example,) = task.encode([chat("say assistant", "assistant", "again", "user\nred")])
    assert scored_text(task, example) == f"assistant{end}user\nred{end}"
    assert task.tokenizer.convert_tokens_to_ids(end) in task.chat.stop_ids
    prompt = task.encode_prompt(chat("say assistant")).ids[0]
    assert list(prompt) == list(example.ids[0][: example.marks[0].argmax()])


@pytest.mark.parametrize(("prompt", "answer"), [(300, 3), (3, 300), (300, 300)])
def test_truncation_keeps_the_template_and_some_of_the_answer(prompt, answer):
    task = Instruction(tiny.tokenizer("llama"), 64, causal=True)
    (example,) = task.encode([chat(" cat" * prompt, " dog" * answer)])
    text = task.tokenizer.decode(example.ids[0])
    assert example.truncated and len(example.ids[0]) == 64
    assert text.startswith("<|start|>user") and "<|start|>assistant\ndog" in text
    assert text.endswith("<|end|>") == (answer == 3)  # a cut answer must not teach it to stop


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize(("context", "choice"), [(300, 2), (2, 300), (300, 300)])
def test_truncation_leaves_every_choice_some_tokens(family, context, choice):
    task = MultipleChoice(tiny.tokenizer(family), 8, causal=family == "llama")
    (example,) = task.encode([Question(" cat" * context, [" dog" * choice, " red"], 1)])
    assert example.truncated and max(map(len, example.ids)) <= 8
    assert "dog" in scored_text(task, example, 0) and "red" in scored_text(task, example, 1)


def test_instruction_loss_is_transformers_mean_over_answer_tokens(settings):
    experiment = prepare(settings("instruction", "gpt2"))
    rows = list(experiment.data.evaluation)
    model = loaded_model(experiment.spec, max_tokens_per_pass=70)
    found = experiment.task.metrics(scoring.evaluate(model, experiment.task, rows))

    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(row.ids[0]).long() for row in rows], batch_first=True)
    marks = pad([torch.tensor(row.marks[0]) for row in rows], batch_first=True)
    stock = AutoModelForCausalLM.from_pretrained(experiment.spec.model)
    expected = stock(ids, labels=ids.masked_fill(marks == 0, -100)).loss
    assert found == pytest.approx(
        {"loss": expected.item(), "perplexity": expected.exp().item()}, rel=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_model_learns_to_answer_and_stop(settings, family):
    experiment = prepare(settings("instruction", family))
    task, model = experiment.task, LoraModel(experiment.spec)
    assert task.tokenizer.pad_token_id == task.tokenizer.eos_token_id
    model.load(model.new_adapter(8, 0), 16)
    rows = task.encode([chat("cat", "red"), chat("the old dog", "red")])
    loop.train(model, task, rows, loop.Objective(), Schedule(80, learning_rate=1e-2), seed=0)
    prompts = [task.encode_prompt(chat(text)).ids[0].tolist() for text in ("cat", "the old dog")]
    assert list(map(task.decode_answer, task.generate(model, prompts, 20))) == ["red", "red"]


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_of_a_huge_text_only_the_ends_are_tokenised(family, monkeypatch):
    text, words = f"red{' old cat' * 1000} dog", with_template(family)
    rows = {
        Classification: LabelledText(text, "blue"),
        MultipleChoice: Question(text, ["red", text], 0),
        Instruction: chat(text, text),
    }

    def tokens():
        examples = [kind(words, 32, family == "llama").encode([row]) for kind, row in rows.items()]
        return [[ids.tolist() for ids in example.ids] for (example,) in examples]

    assert len(Classification(words, 32, causal=False)._clip(text)) < len(text) / 3
    clipped = tokens()
    monkeypatch.setattr(base, "CHARACTERS_PER_TOKEN", 10**6)
    assert clipped == tokens()
