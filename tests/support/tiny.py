"""Random models of each family, a few thousand parameters in size, and rows that they can learn."""

import dataclasses
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from subspace_fl.common.paths import modules_in

TASKS = modules_in("tasks")
WRITING = ("instruction", "preference", "text")  # these need a causal model
WORDS = {
    "animal": ["cat", "dog", "horse", "sheep"],
    "colour": ["red", "green", "blue", "black"],
    "food": ["bread", "rice", "soup", "apple"],
}
FILLER = ["the", "one", "with", "and", "some", "very", "old", "small"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

SIZE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = SIZE | {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ENCODERS = {
    "bert": SIZE,
    "roberta": SIZE | {"type_vocab_size": 1},
    "xlm-roberta": SIZE | {"type_vocab_size": 1},
    "electra": SIZE | {"embedding_size": 16},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    "deberta-v2": SIZE | {"pooler_hidden_size": 32, "relative_attention": True},
    "modernbert": SIZE
    | {"local_attention": 6, "classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 2},
}
CAUSAL = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen2": GROUPED | WINDOWED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | WINDOWED,
    "gemma3_text": GROUPED | WINDOWED,
}


# Any other family shrinks by whichever of these its config has.
SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embedding_size", "emb_dim"), 32),
    **dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size", "lru_width"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_inner"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_head", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "num_experts_per_tok"), 2),
    "linear_num_value_heads": 4,
    "rotary_dim": 4,
    "attention_window": 8,
    "max_position_embeddings": 600,
    "initializer_range": 0.2,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
OWN = {
    "qwen3_5": HYBRID,
    "qwen3_next": HYBRID,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


ENCODER_DECODERS = {
    "t5": {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4},
    "bart": {"d_model": 32, "init_std": 0.2}
    | {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
}
# Every family with each kind of head, and some with the tasks that only add a loss.
CASES = [
    (family, task)
    for family in ENCODERS | CAUSAL
    for task in ("classification", "multiple-choice", "token-classification")
    if (family, task) != ("gemma3_text", "token-classification")
]
CASES += [(family, "instruction") for family in CAUSAL | ENCODER_DECODERS]
CASES += [
    (family, task) for family in ("roberta", "gpt2") for task in ("multi-label", "regression")
]
CASES += [
    (family, task) for family in ("gpt2", "llama", "qwen2") for task in ("preference", "text")
]
UNPACKED = ("deberta-v2", "gemma2", *ENCODER_DECODERS)


def is_encoder(family):
    return family in ENCODER_DECODERS or family in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def tokenizer(family):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    words = " ".join([*WORDS, *FILLER, *(word for group in WORDS.values() for word in group)])
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "<pad>", "</s>", "<|start|>", "<|end|>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([f" {words} user assistant"], trainer)
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family in ("bert", "electra"))
    if is_encoder(family):
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B:1 </s>:1",
            special_tokens=[("<s>", 0), ("</s>", 2)],
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>" if is_encoder(family) else None,  # causal models pad with the end token
        model_input_names=names,
        chat_template=CHAT_TEMPLATE if family in ("llama", "qwen2") else None,
    )


def shrunk(kind, **settings):
    """Keyword arguments for a tiny config of this class, and of its language model and towers."""
    known = {field.name for field in dataclasses.fields(kind)}
    small = {key: value for key, value in SMALL.items() if key in known}
    parts = kind().sub_configs if "text_config" in known else {}
    for name in parts:
        if part := getattr(kind(), name):
            own = settings if name == "text_config" else {}
            small[name] = {"model_type": part.model_type} | shrunk(type(part), **own)
    return small if parts else small | settings


def save_model(family, folder, seed=0, **changes):
    words = tokenizer(family)
    settings = {
        "vocab_size": len(words),
        "bos_token_id": 0,
        "pad_token_id": 1 if is_encoder(family) else None,
        "eos_token_id": 2,
    }
    if family in ENCODER_DECODERS:
        settings |= ENCODER_DECODERS[family] | {"decoder_start_token_id": 1}
    elif family in ENCODERS | CAUSAL:
        # The weights are wide enough that a wrong mask or position shows.
        settings |= {"max_position_embeddings": 600, "initializer_range": 0.2}
        settings |= (ENCODERS | CAUSAL)[family]
    else:
        settings = shrunk(transformers.CONFIG_MAPPING[family], **settings | OWN.get(family, {}))
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    torch.manual_seed(seed)
    # As on the Hub, BERT has a pooler and RoBERTa has none.
    auto = "AutoModelForMaskedLM" if is_encoder(family) else "AutoModelForCausalLM"
    if hasattr(config, "vision_config"):
        auto = "AutoModelForImageTextToText"
    auto = "AutoModel" if family == "bert" else auto
    auto = "AutoModelForSeq2SeqLM" if family in ENCODER_DECODERS else auto
    getattr(transformers, auto).from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def rows(task, count, seed):
    draw, made = random.Random(seed), []
    for index in range(count):
        label = list(WORDS)[index % len(WORDS)]
        word = draw.choice(WORDS[label])
        text = " ".join([*draw.choices(FILLER, k=draw.randint(1, 12)), word])
        if task == "classification":
            made.append({"text": text, "label": label})
        elif task == "multi-label":
            made.append({"text": text, "labels": [label, *["aged"] * ("old" in text)]})
        elif task == "regression":
            made.append({"text": text, "label": 100.5 * (index % 3) + len(text) / 7})
        elif task == "token-classification":
            words = [*text.split(), *draw.sample(WORDS[label], index % 2), "too"]
            tags = ["O"] * (len(text.split()) - 1) + [
                f"B-{label}",
                *[f"I-{label}"] * (index % 2),
                "O",
            ]
            made.append({"tokens": words, "ner_tags": tags})
        elif task == "preference":
            made.append(
                {"prompt": text, "chosen": f"one {label}", "rejected": f"the very old {word}"}
            )
        elif task == "text":
            made.append({"text": f"{text} and one {label}"})
        elif task == "instruction":
            made.append({"instruction": text, "response": f"one {label}", "category": label})
        else:
            choices = [f"very old {label}", *draw.sample(FILLER, draw.randint(1, 3))]
            draw.shuffle(choices)
            made.append(
                {"ctx": text, "endings": choices, "label": choices.index(f"very old {label}")}
            )
    return made


def write_jsonl(path, made):
    path.write_text("".join(json.dumps(row) + "\n" for row in made))
    return str(path)
