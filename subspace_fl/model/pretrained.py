"""What a base model is, found out without loading its weights."""

import copy
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto import modeling_auto as auto

from subspace_fl.common.errors import UserError

DEFAULT_MAX_LENGTH = 1024
POSITIONS_AFTER_PAD = ("mpnet", "camembert", "longformer", "data2vec-text", "ibert", "luke", "xmod")


@dataclass(frozen=True)
class Pretrained:
    name: str  # a Hub id or a folder
    config: Any
    tokenizer: Any

    @property
    def causal(self) -> bool:
        """BERT and its kin have a causal class too, but were not trained as one."""
        masked = self.config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        decodes = not masked or getattr(self.config, "is_decoder", False)
        return decodes and not self.config.is_encoder_decoder

    @property
    def text_config(self) -> Any:
        """A model that also sees or hears keeps its language model's settings apart."""
        return self.config.get_text_config()

    @property
    def sees_ahead(self) -> bool:
        """Whether a causal family's model is set to attend in both directions."""
        both_ways = getattr(self.text_config, "use_bidirectional_attention", None) in (True, "all")
        return both_ways or getattr(self.text_config, "is_causal", None) is False

    def classes(self, auto_class: str) -> list[str]:
        """The names of its classifier's outputs, if it is saved with one of this kind."""
        kinds = self.config.architectures or ()
        has_head = any(kind.endswith(auto_class.removeprefix("AutoModel")) for kind in kinds)
        return [name for _, name in sorted(self.config.id2label.items())] if has_head else []

    @cached_property
    def word_tokenizer(self) -> Any:
        """One that gives a word alone the tokens that it has after a space."""
        tokenizer = AutoTokenizer.from_pretrained(
            self.name, add_prefix_space=True, trust_remote_code=False
        )
        tokenizer.pad_token = self.tokenizer.pad_token
        return tokenizer

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        found = [getattr(part, "eos_token_id", None) for part in (self.config, self.text_config)]
        with suppress(OSError):  # it has no generation_config.json
            found.append(GenerationConfig.from_pretrained(self.name).eos_token_id)
        ids = {i for entry in found for i in (entry if isinstance(entry, list) else [entry])}
        # A config's default can be an ordinary word in this vocabulary.
        return tuple(sorted(ids & self.tokenizer.added_tokens_decoder.keys()))

    @property
    def positions(self) -> int:
        """The longest sequence that the model takes."""
        config = self.text_config
        names = ("max_position_embeddings", "max_seq_len")
        positions = next((n for name in names if (n := getattr(config, name, 0) or 0) > 0), 2**31)
        if "roberta" in config.model_type or config.model_type in POSITIONS_AFTER_PAD:
            positions -= config.pad_token_id + 1
        return positions

    def max_length(self, wanted: int) -> int:
        """`wanted` tokens, or for 0 as many as the model takes, up to a default."""
        if wanted > self.positions:
            raise UserError(f"max-length is {wanted}, but {self.name} takes {self.positions}.")
        return wanted or min(self.positions, DEFAULT_MAX_LENGTH)

    def model_class(self, auto_class: str) -> Any:
        if auto_class == "AutoModelForCausalLM" and self.sees_ahead:
            raise UserError(
                f"{self.name} is set to attend in both directions (is_causal=false), so it would "
                "see the tokens that it is scored on. It can only classify."
            )
        classes = getattr(transformers, auto_class)._model_mapping
        if type(self.config) not in classes:
            raise UserError(
                f"Transformers has no {auto_class} for {self.config.model_type} models."
            )
        return classes[type(self.config)]

    def config_for(self, auto_class: str) -> Any:
        """A copy of the config that this class of model takes."""
        text_only = self.model_class(auto_class).config_class is type(self.text_config)
        return copy.deepcopy(self.text_config if text_only else self.config)


@lru_cache(maxsize=2)
def open_pretrained(name: str) -> Pretrained:
    # Transformers reports the new head as missing weights; `LoraModel` checks what is missing.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # PEFT imports bitsandbytes wherever it is installed, which warns about an optional kernel.
    for library in ("bitsandbytes", "kernels._internals.hf_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        kind = "folder" if Path(name).is_dir() else "id on the Hugging Face Hub, and not a folder"
        raise UserError(
            f"model {name!r} is not a loadable model {kind}: {str(error).strip().splitlines()[0]}"
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"model {name!r} has no tokenizer files. Save its tokenizer beside it.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return Pretrained(name, config, tokenizer)
