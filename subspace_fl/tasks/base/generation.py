"""Greedy generation, in batches of prompts of similar length."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from subspace_fl.model.hardware import memory_advice

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

MOST_PROMPTS = 32
PASSES_OF_ROOM = 4  # with no backward pass, the prompts of a batch may be this many passes long


@memory_advice()
@torch.no_grad()
def generate(
    model: "LoraModel", tokenizer: Any, prompts: list[list[int]], new_tokens: int, stops: list[int]
) -> list[list[int]]:
    """For each prompt, the tokens up to and with the first stop, if it came to one."""
    two_sided = model.module.config.is_encoder_decoder
    used = [1 if two_sided else len(prompt) for prompt in prompts]  # of the decoder's positions
    room = [max(1, min(new_tokens, model.pretrained.positions - taken)) for taken in used]
    found: dict[int, list[int]] = {}
    for group in _batches(prompts, room, PASSES_OF_ROOM * model.forward.max_tokens):
        batch = tokenizer.pad(
            {"input_ids": [prompts[i] for i in group]},
            padding_side="right" if two_sided else "left",
            return_tensors="pt",
        )
        output = model.module.eval().generate(
            **batch.to(model.device),
            max_new_tokens=room[group[0]],
            do_sample=False,
            num_beams=1,
            eos_token_id=stops,
            pad_token_id=tokenizer.pad_token_id,
        )
        for index, ids in zip(group, output[:, used[group[0]] :].tolist(), strict=True):
            end = next((place for place, token in enumerate(ids) if token in stops), len(ids))
            found[index] = ids[: end + 1]
    return [found[index] for index in range(len(prompts))]


def _batches(prompts: list[list[int]], room: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """The longest first. All in a batch have the same room, so that none cuts another short."""
    group: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
        if group:
            most = min(MOST_PROMPTS, tokens // len(prompts[group[0]]))
            if len(group) >= most or room[index] != room[group[0]]:
                yield group
                group = []
        group.append(index)
    if group:
        yield group
