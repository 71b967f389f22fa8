"""What a pretrained checkpoint is, found out without loading its weights."""

import logging
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import modeling_auto as auto

from subspace_fl.errors import UserError

DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a Hub id or a folder
    config: Any
    tokenizer: Any

    @property
    def causal(self) -> bool:
        """BERT and its kin have a causal class too, but were not trained as one."""
        masked = self.config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return not masked or getattr(self.config, "is_decoder", False)

    @property
    def positions(self) -> int:
        """The longest sequence that the model takes."""
        positions = getattr(self.config, "max_position_embeddings", None) or 2**31
        if "roberta" in self.config.model_type or self.config.model_type in ("mpnet", "camembert"):
            positions -= self.config.pad_token_id + 1  # their positions count from there
        return positions

    def max_length(self, wanted: int) -> int:
        """`wanted` tokens, or for 0 as many as the model takes, up to a default."""
        if wanted > self.positions:
            raise UserError(f"max-length is {wanted}, but {self.name} takes {self.positions}.")
        return wanted or min(self.positions, DEFAULT_MAX_LENGTH)

    def model_class(self, task: str) -> Any:
        if task == "classification":
            classes = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        elif self.causal:
            classes = auto.MODEL_FOR_CAUSAL_LM_MAPPING
        elif task == "multiple-choice":
            classes = auto.MODEL_FOR_MULTIPLE_CHOICE_MAPPING
        else:
            raise UserError(
                f"Instruction tuning needs a model that generates text, and {self.name} is an "
                "encoder. Set model, to HuggingFaceTB/SmolLM2-135M-Instruct for example."
            )
        if type(self.config) not in classes:
            raise UserError(f"Transformers has no {task} head for {self.config.model_type} models.")
        return classes[type(self.config)]

    def skeleton(self, task: str, **settings: Any) -> Any:
        """The model with shapes but no weights."""
        config = type(self.config).from_dict(self.config.to_dict(), **settings)
        with torch.device("meta"):
            return self.model_class(task)(config)


@lru_cache(maxsize=2)
def open_checkpoint(name: str) -> Checkpoint:
    # Transformers reports the new head as missing weights; `load_model` checks what is missing.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # PEFT imports bitsandbytes wherever it is installed, which warns about an optional kernel.
    for library in ("bitsandbytes", "kernels._internals.hf_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        kind = "folder" if Path(name).is_dir() else "id on the Hugging Face Hub, and not a folder"
        raise UserError(
            f"model {name!r} is not a loadable model {kind}: {str(error).splitlines()[0]}"
        ) from error
    if config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder model. Use an encoder or a causal model.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"model {name!r} has no tokenizer files. Save its tokenizer beside it.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return Checkpoint(name, config, tokenizer)
