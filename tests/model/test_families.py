"""A model that is accepted gives stock Transformers' scores."""

import json

import pytest
import stock_scores
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from subspace_fl.common.errors import UserError
from subspace_fl.model.fast import attention, graphs

# Beside the families of the fast path's own tests.
ENCODERS = [
    *("albert", "big_bird", "camembert", "convbert", "data2vec-text", "deberta", "ernie", "esm"),
    *("eurobert", "fnet", "longformer", "megatron-bert", "mobilebert", "mpnet", "nomic_bert"),
    *("nystromformer", "rembert", "roformer", "squeezebert"),
]
CLASSIFY_AND_GENERATE = [
    *("biogpt", "bloom", "falcon", "gemma3", "glm4", "gpt_bigcode", "gpt_neo", "gpt_neox"),
    *("gpt_oss", "gptj", "mixtral", "mpt", "olmo2", "opt", "phi", "phi3", "phimoe", "qwen2_moe"),
    *("qwen3_5", "qwen3_moe", "qwen3_next", "smollm3", "stablelm", "starcoder2"),
]
GENERATE = ["codegen", "cohere2", "granite", "lfm2", "llama4", "mamba", "olmoe", "rwkv", "xglm"]
CASES = [(family, "classification") for family in (*ENCODERS, *CLASSIFY_AND_GENERATE)]
CASES += [(family, "instruction") for family in (*CLASSIFY_AND_GENERATE, *GENERATE)]
CASES += [(family, "multiple-choice") for family in ("albert", "convbert", "falcon", "gemma3")]
QUICK = {"num_clients": 1, "num_server_rounds": 1, "max_local_examples": 16, "learning_rate": 1e-2}


@torch.no_grad()
def assert_stock_agrees(folder):
    before, after = (row["loss"] for row in folder.metrics())
    assert before != after == pytest.approx(stock_scores.loss_of(folder.path), rel=2e-4)


@pytest.mark.parametrize(("family", "task"), CASES)
def test_the_model_cards_snippet_gives_the_runs_loss(run, command, tmp_path, family, task):
    folder = run(task, family=family, **QUICK)
    assert_stock_agrees(folder)
    assert not [name for name in load_file(folder.weights_path) if "vis" in name]
    command("export", folder.path, tmp_path / "model")


@pytest.mark.parametrize(("family", "change"), [("llama", False), ("bert", True)])
def test_a_configs_own_direction_of_attention_holds(run, tmp_path, family, change):
    assert_stock_agrees(
        run(model=tiny.save_model(family, tmp_path / "m", is_causal=change), **QUICK)
    )


@pytest.mark.parametrize(("family", "changes"), [("llama", {"is_causal": False}), ("xlnet", {})])
def test_a_model_that_sees_the_answer_is_refused(run, tmp_path, family, changes):
    with pytest.raises(UserError, match=r"see the tokens that (it is|they are) scored on"):
        run("instruction", model=tiny.save_model(family, tmp_path / "m", **changes))


@pytest.mark.parametrize("task", ["classification", "multiple-choice", "regression"])
def test_the_snippet_works_on_a_base_with_another_head(run, model_folder, tmp_path, task):
    auto = transformers.AutoModelForSequenceClassification
    auto.from_pretrained(model_folder("bert"), id2label={0: "no", 1: "yes"}).save_pretrained(
        tmp_path / "m"
    )
    tiny.tokenizer("bert").save_pretrained(tmp_path / "m")
    assert_stock_agrees(run(task, model=str(tmp_path / "m"), **QUICK))


def test_a_causal_classifier_sees_where_a_pair_divides(run, command, written, tmp_path):
    rows = [row | {"text_pair": "some one"} for row in tiny.rows("classification", 40, 0)]
    folder = run(family="llama", data=written(rows), eval_data="", **QUICK)
    command("export", folder.path, tmp_path / "model")
    stock = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")
    assert stock.tokenizer.decode(stock.tokenizer("old", "cat").input_ids) == "old</s>cat"
    ours = json.loads(command("predict", folder.path, "old", "--pair", "cat"))
    assert ours["probability"] == pytest.approx(
        stock({"text": "old", "text_pair": "cat"})["score"], rel=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"alora_invocation_tokens": [3]},
        {"use_dora": True},
        {"bias": "all"},
        {"trainable_token_indices": [3]},
    ],
    ids=str,
)
def test_an_adapter_that_is_not_plain_lora_is_refused(run, model_folder, tmp_path, options):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, **options)
    get_peft_model(base, lora).save_pretrained(tmp_path / "stock")
    with pytest.raises(UserError, match=f"must be plain LoRA.*{next(iter(options))}"):
        run("instruction", init_adapter=str(tmp_path / "stock"))


def test_an_adapter_for_another_base_of_the_same_shape_is_refused(run, tmp_path):
    first = run(name="first", num_server_rounds=0)
    with pytest.raises(UserError, match="is another model"):
        run(init_adapter=str(first.path), model=tiny.save_model("bert", tmp_path / "m", seed=1))


@pytest.mark.parametrize("masked", [False, True])
def test_the_gpus_attention_shares_key_heads_only_where_a_linear_kernel_can(monkeypatch, masked):
    q, k, v = torch.randn(2, 4, 8, 4), torch.randn(2, 2, 8, 4), torch.randn(2, 2, 8, 4)
    bias, fused = (
        torch.full((8, 8), -torch.inf).triu(1),
        torch.nn.functional.scaled_dot_product_attention,
    )
    expected, shared = fused(q, k, v, is_causal=True, scale=0.3, enable_gqa=True), []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *parts, **options: shared.append(options["enable_gqa"]) or fused(*parts, **options),
    )
    for dtype in (torch.float32, torch.bfloat16):
        mask = bias.to(dtype) if masked else None
        found = attention._attend_fused(q.to(dtype), k.to(dtype), v.to(dtype), mask, 0.3, 0)
        torch.testing.assert_close(found.float(), expected, atol=0.05, rtol=0)
    assert shared == [False, not masked]


def test_a_rotary_embedding_that_follows_the_length_gets_no_graphs():
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    gemma = transformers.Gemma3TextConfig()
    assert graphs.can_record(gemma) and graphs.can_record(transformers.BertConfig())
    gemma.rope_parameters["full_attention"] = dynamic
    assert not graphs.can_record(gemma)
    assert not graphs.can_record(transformers.LlamaConfig(rope_parameters=dynamic))
