"""Log-probabilities of given tokens, without keeping a (tokens × vocabulary) matrix."""

from typing import Any

import torch
from torch import Tensor

from subspace_fl.model.fast.linear import FrozenWeight

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**27}


class _TargetLogProbs(torch.autograd.Function):
    """The vocabulary is frozen, so a chunk's gradient is known as soon as its logits are."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, vocabulary: FrozenWeight, targets: Tensor) -> Tensor:
        step = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(vocabulary.weight))
        log_probs, slopes = [], []
        for states, wanted in zip(hidden.split(step), targets[:, None].split(step), strict=True):
            logits = vocabulary.apply(states).float()
            torch.log_softmax(logits, 1, out=logits)
            log_probs.append(logits.gather(1, wanted)[:, 0])
            if ctx.needs_input_grad[0]:
                errors = logits.exp_().scatter_(1, wanted, log_probs[-1].expm1()[:, None])
                slopes.append(vocabulary.apply_transposed(errors.to(hidden.dtype)))
        if slopes:
            ctx.save_for_backward(torch.cat(slopes))
        return torch.cat(log_probs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return (slopes * -gradient[:, None]).to(slopes.dtype), None, None


def target_log_probs(hidden: Tensor, vocabulary: FrozenWeight, targets: Tensor) -> Tensor:
    """log softmax(hidden·Wᵀ)[target] for each row of `hidden`."""
    return _TargetLogProbs.apply(hidden, vocabulary, targets)
