"""The skew-aware classifier, against stock features, a dense Adam and known class priors."""

import math

import numpy as np
import pytest
import tiny
import torch
import transformers
from parts import loaded_model, prepare
from safetensors.torch import load_file

from subspace_fl.client.work import Client
from subspace_fl.config.keys import Schedule
from subspace_fl.model.lora import LoraModel
from subspace_fl.tasks.base.features import output_features
from subspace_fl.training import Objective, loop

WEIGHT = "base_model.model.classifier.weight"


def stock_features(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(**batch).pooler_output.detach().double()


def test_the_output_layer_starts_from_the_label_names(run, model_folder):
    labels = "food,colour,animal,very_old-cat"
    folder = run(num_server_rounds=0, labels=labels, classifier="skew-aware")
    names = stock_features(model_folder("bert"), ["food", "colour", "animal", "very old cat"])
    mean = names.mean(0)
    expected = names - torch.outer(names @ mean, mean) / (mean @ mean)
    expected *= 30 / names.square().sum(1).mean()
    found = load_file(folder.weights_path)[WEIGHT]
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0)


def test_the_output_layers_steps_equal_the_dense_formula(settings, model_folder):
    experiment = prepare(settings(pooling="model"))
    model, rows = LoraModel(experiment.spec), experiment.data.evaluation
    start = model.new_adapter(2, seed=0)
    model.load(start, 4)
    schedule = Schedule(2, 0, 6, learning_rate=0, head_learning_rate=0.05, max_grad_norm=0)
    counts = np.array([0, 1, 40])
    trained, _ = loop.train(model, experiment.task, rows, Objective(), schedule, 5, counts)

    made = tiny.rows("classification", 16, seed=1)
    x = stock_features(model_folder("bert"), [row["text"] for row in made])
    targets = torch.tensor([row.target for row in rows])
    mean, spread = x.mean(0), (x - x.mean(0)).square().sum(1).mean().sqrt()
    along = torch.outer(mean, mean) / (mean @ mean)
    standardise = (torch.eye(32) - along) / spread + along * 0.3 / mean.norm()
    first = second = 0
    weight = start[WEIGHT].double().requires_grad_()
    for step, batch in enumerate(loop.batches(16, schedule, 5), 1):
        logits = x[batch] @ weight.T + torch.tensor([0.1, 0.4, 1]).log()
        loss = torch.nn.functional.cross_entropy(logits, targets[batch])
        gradient = torch.autograd.grad(loss, weight)[0] @ standardise
        first = 0.9 * first + 0.1 * gradient
        second = 0.999 * second + 0.001 * gradient.square().mean()
        move = first / (1 - 0.9**step) / (second / (1 - 0.999**step)).sqrt()
        weight.data -= 0.05 * move @ standardise
    torch.testing.assert_close(trained[WEIGHT].double(), weight.data, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [*tiny.ENCODERS, "gpt2", "llama"])
def test_the_features_are_what_gives_the_logits(settings, family):
    experiment = prepare(settings(family=family))
    model = loaded_model(experiment.spec, max_tokens_per_pass=40)
    rows = list(experiment.data.evaluation)
    features = output_features(model, rows)
    with torch.no_grad():
        logits = model.forward.head_logits(rows)
        torch.testing.assert_close(
            features @ model.head[model.output_name].T, logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_real_imbalance_is_learnt(run, written, family):
    # No text is on both sides, but the model is shown only the start that they all share.
    rows = [
        {"text": f"{'the one ' * 9}{n}", "label": "food" if n % 10 else "animal"}
        for n in range(310)
    ]
    keys = {"partitioner": "iid", "num_server_rounds": 12, "learning_rate": 5e-3, "max_length": 8}
    data, eval_data = written(rows[10:]), written(rows[:10], "eval.jsonl")
    final = run(family=family, data=data, eval_data=eval_data, **keys)
    entropy = -0.9 * math.log(0.9) - 0.1 * math.log(0.1)
    assert final.metrics()[-1]["loss"] == pytest.approx(entropy, abs=0.03)  # even odds give 0.69


def test_a_reply_holds_nothing_by_class_but_the_weights(run, monkeypatch):
    replies, answer = [], Client.answer
    monkeypatch.setattr(
        Client, "answer", lambda *call: replies.append(answer(*call)) or replies[-1]
    )
    weights = load_file(run(num_server_rounds=1, classifier="skew-aware").weights_path)
    assert len(replies) == 3
    for reply in replies:
        assert reply.trained.keys() == weights.keys() and not reply.sums
        assert all(map(np.isscalar, reply.metrics.values())) and len(reply.metrics) == 6
