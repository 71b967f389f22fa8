"""Random models of each family, a few thousand parameters in size, and rows that they can learn."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TASKS = ("classification", "multiple-choice", "instruction")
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
    if family in ENCODERS:
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B:1 </s>:1",
            special_tokens=[("<s>", 0), ("</s>", 2)],
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>" if family in ENCODERS else None,  # causal models pad with the end token
        model_input_names=names,
        chat_template=CHAT_TEMPLATE if family in ("llama", "qwen2") else None,
    )


def save_model(family, folder, seed=0):
    words = tokenizer(family)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(words),
        max_position_embeddings=600,
        initializer_range=0.2,  # wide enough that a wrong mask or position shows
        bos_token_id=0,
        pad_token_id=1 if family in ENCODERS else None,
        eos_token_id=2,
        **(ENCODERS | CAUSAL)[family],
    )
    torch.manual_seed(seed)
    # As on the Hub, BERT has a pooler and RoBERTa has none.
    auto = "AutoModelForCausalLM" if family in CAUSAL else "AutoModelForMaskedLM"
    getattr(transformers, "AutoModel" if family == "bert" else auto).from_config(
        config
    ).save_pretrained(folder)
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
