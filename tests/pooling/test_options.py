"""The flags of pooling, and what plans and other commands make of a pooling model."""

import json

import pytest

from octavo.accuracy.scoring import Subject
from octavo.cli import plan
from octavo.cli.main import main
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

SEQUENCES = "ForSequenceClassification"


def plan_of(folder, **flags):
    return prepare(EngineOptions(model=str(folder), device="cpu", **flags))[1]


@pytest.mark.parametrize(
    ("head", "settings", "wanted"),
    [
        ("", {}, ("MEAN", ("embed", "token_embed"), False)),
        ("", {"pooling_type": "cls", "normalize": True}, ("CLS", ("embed", "token_embed"), True)),
        ("", {"pooling_type": "ALL", "step_tag_id": None}, ("ALL", ("token_embed",), False)),
        (SEQUENCES, {"use_activation": False}, ("CLS", ("classify",), False)),
        (SEQUENCES, {"pooling_type": "ALL"}, ("ALL", ("token_classify",), True)),
    ],
)
def test_pooler_config_lies_over_the_defaults(saved, head, settings, wanted):
    pooler = plan_of(saved("bert", head), pooler_config=settings).config.pooler
    assert (pooler.type.value, pooler.tasks, pooler.use_activation) == wanted


def by_tokens(*tokens, **others):
    return {"hf_overrides": {"classifier_from_token": list(tokens), **others}}


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (["bert"], {"pooler_config": {"pooling_type": "STEP"}}, "not CLS, LAST, MEAN or ALL"),
        (["bert"], {"pooler_config": {"dimensions": 89}}, "from 1 to 88"),
        (["bert"], {"pooler_config": {"use_activation": "no"}}, "true or false"),
        (["bert"], {"pooler_config": {"logit_bias": 1}}, "logit_bias"),
        (["bert", SEQUENCES], {"pooler_config": {"dimensions": 1}}, "classifies"),
        (["bert"], {"runner": "generate"}, "no head to generate with"),
        (["bert"], {"convert": "classify"}, "not saved with a classifier"),
        (["bert"], {"max_model_len": 201}, "more than the 200 positions"),
        (["bert"], {"max_num_batched_tokens": 100}, "batched-tokens 200, or a smaller"),
        (["bert"], by_tokens("token_5", "token_6"), "only a decoder"),
        (["qwen3", "ForCausalLM"], {"pooler_config": {"dimensions": 4}}, "--runner pooling"),
        (["qwen3", "ForCausalLM"], {"runner": "pooling", "convert": "none"}, "--convert embed"),
        (["qwen3", "ForCausalLM"], {"runner": "generate", "convert": "embed"}, "not generate"),
        (["qwen3", "ForCausalLM"], {"convert": "classify"}, "classifier_from_token"),
        (["qwen3", "ForCausalLM"], by_tokens("no", "token_6"), "'no', which is not one token"),
        (["qwen3", "ForCausalLM"], by_tokens(5, 6), "each as text"),
        (["qwen3", "ForCausalLM"], by_tokens("token_5", method="sum"), "method is"),
        (["qwen3", "ForCausalLM"], by_tokens("token_5", is_original_qwen3_reranker=True), "two"),
    ],
)
def test_flags_that_cannot_work_are_refused(saved, model, flags, words):
    with pytest.raises(ValueError, match=words):
        plan_of(saved(*model), **flags)


def test_the_caches_flags_change_nothing_of_an_encoder(saved):
    usual, asked = (
        plan_of(saved()),
        plan_of(saved(), kv_cache_dtype="int4", num_gpu_blocks_override=2),
    )
    assert (asked.kv_format, asked.blocks) == (usual.kv_format, usual.blocks)
    assert not usual.warnings
    assert asked.warnings == (
        "--kv-cache-dtype, --num-gpu-blocks-override: no effect, since an encoder has no cache.",
    )


@pytest.mark.parametrize("device", ["cpu", "h100", "tpu-v6e"])
def test_the_plan_of_an_encoder(saved, capsys, device):
    arguments = [str(saved("bert", SEQUENCES)), "--device", device]
    plan.run("plan", arguments)
    text = capsys.readouterr().out
    assert "Pooling   CLS, 2 classes, softmax; for classify\nKV cache  none" in text
    assert "fp8" not in text
    plan.run("plan", [*arguments, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["has_kv_cache"], summary["pooler"]["width"]) == (False, 2)


@pytest.mark.parametrize("command", ["generate hi", "bench throughput", "bench latency"])
def test_commands_that_generate_name_those_that_pool(saved, capsys, command):
    assert main([*command.split(), "--model", str(saved())]) == 2
    assert "the model pools. Use `octavo serve`" in capsys.readouterr().err


def test_eval_and_calibrate_refuse_a_pooling_model(saved):
    with pytest.raises(ValueError, match="is a pooling model"):
        Subject(EngineOptions(model=str(saved())), "any", 100)
