"""Each task as Transformers' and TRL's own guides train it with PEFT, scored by other libraries.

Each function takes a model's name, training and test rows, and the Trainer's options. It returns
the training's seconds and the scores.
"""

import math

import numpy as np
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from scipy.stats import pearsonr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score

LENGTH = 1024


def lora(task_type):
    # "all-linear" would take in a token classifier's head, which PEFT then refuses to train.
    layers = ["query", "key", "value", "dense"] if task_type == "TOKEN_CLS" else "all-linear"
    return LoraConfig(task_type=task_type, r=8, lora_alpha=16, target_modules=layers)


def fit(model, task_type, train, collator, options):
    arguments = transformers.TrainingArguments(**options)
    model = get_peft_model(model, lora(task_type))
    trainer = transformers.Trainer(model, arguments, collator, Dataset.from_list(train))
    return trainer, trainer.train().metrics["train_runtime"]


def token_classification(name, train, test, options):
    tags = sorted({tag for row in train for tag in row["ner_tags"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)

    def encode(row):
        inputs = tokenizer(row["tokens"], is_split_into_words=True, truncation=True)
        words = inputs.word_ids()
        labels = [
            -100 if word in (None, before) else tags.index(row["ner_tags"][word])
            for word, before in zip(words, [None, *words], strict=False)
        ]
        return {**inputs, "labels": labels}

    auto = transformers.AutoModelForTokenClassification
    model = auto.from_pretrained(name, num_labels=len(tags))
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    trainer, seconds = fit(model, "TOKEN_CLS", list(map(encode, train)), collator, options)
    logits, labels, _ = trainer.predict(Dataset.from_list(list(map(encode, test))))
    right, picked = (
        [[tags[tag] for tag in row[scored]] for row, scored in zip(rows, labels >= 0, strict=True)]
        for rows in (labels, logits.argmax(2))
    )
    return seconds, {"f1": entity_f1(right, picked)}


def with_head(name, train, test, options, target, **head):
    """The seconds, and the test rows' logits and targets."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, test = (
        [{**tokenizer(row["text"], truncation=True), "labels": target(row)} for row in rows]
        for rows in (train, test)
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **head)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer, seconds = fit(model, "SEQ_CLS", train, collator, options)
    return seconds, *trainer.predict(Dataset.from_list(test))[:2]


def multi_label(name, train, test, options):
    names = sorted({label for row in (*train, *test) for label in row["labels"].split("|")})

    def target(row):
        return [float(label in row["labels"].split("|")) for label in names]

    head = {"num_labels": len(names), "problem_type": "multi_label_classification"}
    seconds, logits, right = with_head(name, train, test, options, target, **head)
    return seconds, {"f1": f1_score(right, logits > 0, average="micro")}


def regression(name, train, test, options):
    values = np.array([row["label"] for row in train])

    def target(row):
        return float((row["label"] - values.mean()) / values.std())

    seconds, logits, right = with_head(name, train, test, options, target, num_labels=1)
    return seconds, {"pearson": pearsonr(logits[:, 0], right)[0]}


def text(name, train, test, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")

    def windows(rows):
        whole = (tokenizer.encode(row["text"] + tokenizer.eos_token) for row in rows)
        parts = (
            ids[at : at + LENGTH] for ids in whole for at in range(0, len(ids) - 1, LENGTH - 1)
        )
        return [{"input_ids": ids, "labels": ids} for ids in parts]

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer, seconds = fit(model, "CAUSAL_LM", windows(train), collator, options)
    model, total, count = trainer.model.eval().requires_grad_(False), 0.0, 0
    for window in windows(test):
        scored = len(window["labels"]) - 1
        total += scored * model(**collator([window]).to(model.device)).loss.item()
        count += scored
    return seconds, {"loss": total / count, "perplexity": math.exp(total / count)}


def preference(name, train, test, options, chat_template):
    from trl import DPOConfig, DPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template or chat_template
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    train, test = (
        Dataset.from_list(
            [{k: [{"role": r, "content": row[k]}] for k, r in roles.items()} for row in rows]
        )
        for rows in (train, test)
    )
    trainer = DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        args=DPOConfig(**options, gradient_checkpointing=False),
        train_dataset=train,
        eval_dataset=test,
        processing_class=tokenizer,
        peft_config=lora("CAUSAL_LM"),
    )
    seconds = trainer.train().metrics["train_runtime"]
    trainer.evaluate()
    found = trainer.state.log_history[-1]
    return seconds, {
        "reward_accuracy": found["eval_rewards/accuracies"],
        "loss": found["eval_loss"],
    }
