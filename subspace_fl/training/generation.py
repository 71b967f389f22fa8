"""Greedy answers from an instruction-tuned model."""

from collections.abc import Sequence

import torch

from subspace_fl.tasks import Instruction
from subspace_fl.tasks.base import Example
from subspace_fl.training.hardware import memory_advice
from subspace_fl.training.model import LoraModel

SAMPLES = 3
SAMPLE_TOKENS = 48


@memory_advice()
def generate(
    model: LoraModel, task: Instruction, prompts: Sequence[list[int]], max_new_tokens: int
) -> list[str]:
    """Answer tokenised prompts, as one batch."""
    tokenizer = task.tokenizer
    batch = tokenizer.pad({"input_ids": list(prompts)}, padding_side="left", return_tensors="pt")
    length = batch["input_ids"].shape[1]
    room = model.checkpoint.positions - length
    with torch.no_grad():
        output = model.module.eval().generate(
            **batch.to(model.device),
            max_new_tokens=max(1, min(max_new_tokens, room)),
            do_sample=False,
            eos_token_id=task.chat.stop_ids,
            pad_token_id=tokenizer.pad_token_id,
        )
    return [task.decode_answer(ids) for ids in output[:, length:].tolist()]


def sample_answers(
    model: LoraModel, task: Instruction, rows: Sequence[Example]
) -> list[tuple[str, str, str]]:
    """(prompt, reference, the model's answer) for the first few rows."""
    examples = [rows[index] for index in range(min(SAMPLES, len(rows)))]
    prompts = [row.ids[0][: row.marks[0].argmax()].tolist() for row in examples]
    references = [task.decode_answer(row.ids[0][row.marks[0] > 0].tolist()) for row in examples]
    answers = generate(model, task, prompts, SAMPLE_TOKENS)
    return list(zip(task.tokenizer.batch_decode(prompts), references, answers, strict=True))
