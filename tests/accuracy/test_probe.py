"""The check of the cache at warm-up."""

import re
import subprocess
import sys

import numpy as np
import pytest
from accuracy.rig import OUTLIERS, SMALL, edited, with_key_bias, with_swinging_keys
from support import GPT2, SMOL, greedy, load, random_tokens, score

from octavo.accuracy import passage
from octavo.accuracy.damage import Attention
from octavo.accuracy.texts import EVALUATION
from octavo.frontend.tokenizer import FILES, Tokenizer
from octavo.planning.inputs import gather
from octavo.planning.prepare import prepare
from octavo.spec.formats import CACHE_DTYPES, Encoding
from octavo.spec.options import EngineOptions

QUANTIZED = [name for name in CACHE_DTYPES if Encoding(name).bits < 16]
SLOW = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def wrecked(random_model, tmp_path_factory):
    return with_swinging_keys(random_model(**SMALL), tmp_path_factory.mktemp("wrecked"), [2])


def start(caplog, model, **flags):
    """An LLM, and its warnings of damage."""
    caplog.clear()
    llm = load(model, **flags)
    warnings = [r.message for r in caplog.records if r.levelname == "WARNING"]
    return llm, [each for each in warnings if "damages" in each]


def setting(warning):
    name, value = re.search(r"This works.*: --(\S+) (.*?)\. ", warning).groups()
    return {name.replace("-", "_"): value}


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_per_token_head", "int8", "int4"])
def test_a_wrecked_layer_is_named_with_a_setting_that_works(wrecked, caplog, format):
    flags, tokens = {"dtype": "float32", "skip_tokenizer_init": True}, random_tokens(100)
    true = score(load(wrecked, **flags), tokens)
    flags["kv_cache_dtype"] = format
    before, (warning,) = start(caplog, wrecked, **flags)
    assert f"The {format} cache damages layer 2:" in warning
    after, warnings = start(caplog, wrecked, **flags | setting(warning))
    assert not warnings
    assert np.abs(score(after, tokens) - true).mean() < np.abs(score(before, tokens) - true).mean()


def test_where_bfloat16_would_not_do_either_the_setting_is_float16(wrecked, caplog):
    _, (warning,) = start(caplog, wrecked, kv_cache_dtype="int8")
    assert setting(warning) == {"kv_cache_dtype": "k=float16,v=int8"}


def test_large_key_biases_damage_fp8_and_not_the_centred_formats(random_model, tmp_path, caplog):
    model = with_key_bias(random_model(**SMALL), tmp_path, {0: dict.fromkeys([15, 31], 600)})
    _, (warning,) = start(caplog, model, kv_cache_dtype="fp8")
    assert setting(warning) == {"kv_cache_dtype": "int8"}
    for format in ("int8", "int4"):
        assert not start(caplog, model, kv_cache_dtype=format)[1]
        assert "Checked the cache" in caplog.text


def test_the_check_reads_far_tokens_at_four_bits_and_the_others_at_eight(random_model):
    flags = {"model": str(random_model(**SMALL)), "device": "cpu"}
    int8, int4 = (prepare(EngineOptions(**flags, kv_cache_dtype=f))[1] for f in ("int8", "int4"))
    heads = np.random.default_rng(0).normal(size=(96, 320)).astype(np.float32)
    near, far = (Attention(int4.config, 0, each, 16) for each in (heads[:80], heads))
    assert near.damage(int4).error == pytest.approx(near.damage(int8).error)
    assert far.damage(int4).error > 4 * far.damage(int8).error


def test_scales_that_clip_are_reported_and_left_alone(random_model, tmp_path, caplog):
    def change(tensors):
        for layer, scale in enumerate([0.02, 0.02, 0.02, 0.002]):
            tensors[f"model.layers.{layer}.self_attn.kv_scale"] = np.array(scale, np.float32)

    model = edited(random_model(**SMALL), tmp_path, change)
    llm, (warning,) = start(caplog, model, kv_cache_dtype="fp8")
    assert re.search(r"damages layer 3: .* is clipped\. This works: --kv-cache-dtype int8", warning)
    assert llm._offline.engine.plan.kv_scales[3].k == pytest.approx((0.002, 0.002))


@pytest.mark.parametrize(
    "flags",
    [
        {"num_gpu_blocks_override": 1},
        {"max_model_len": 17},
        {"max_num_batched_tokens": 3},
        {"block_size": 4096},
        {"device": "reference", "block_size": 5},
    ],
    ids=str,
)
def test_the_check_works_within_any_plan(wrecked, caplog, flags):
    _, (warning,) = start(caplog, wrecked, kv_cache_dtype="int8", **flags)
    assert "layer 2" in warning


def test_the_check_leaves_no_trace_and_skips_what_it_cannot_judge(wrecked, caplog, monkeypatch):
    def answer(**flags):
        llm = load(wrecked, kv_cache_dtype="int8", **flags)
        return llm.generate(random_tokens(70), greedy(4, logprobs=2))[0].outputs

    load(wrecked, kv_cache_dtype="int8", load_format="dummy")
    load(wrecked)
    assert "attention is off" not in caplog.text
    load(wrecked, kv_cache_dtype="int8", max_model_len=2)
    checked = answer()
    monkeypatch.setattr("octavo.accuracy.probe.Probe.check", lambda *arguments: None)
    assert checked == answer()


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_the_text_gets_the_tokens_that_the_tokenizer_gives(model):
    source, (options, config, _) = gather(EngineOptions(model=model, device="cpu"))
    tokenizer = Tokenizer(model, source.find_all(FILES))
    tokens = [tokenizer.token_for("bos_token"), *tokenizer.encode(passage.TEXT)]
    assert passage.tokens(options, source, config) == tokens[:128]


def test_the_engine_checks_its_text_without_transformers():
    script = f"""
import sys
from octavo.engine import start
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions
options = EngineOptions(model={SMOL!r}, kv_cache_dtype="int8", max_model_len=64)
start.start_engine(options, *prepare(options))
print("transformers" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "False\n", result.stderr
    assert "Checked the cache" in result.stderr


@pytest.mark.parametrize("model", [SMOL, GPT2])
@pytest.mark.parametrize(
    "format", [name if name == "int4" else pytest.param(name, marks=SLOW) for name in QUANTIZED]
)
def test_a_healthy_model_gets_no_warning(caplog, model, format):
    assert start(caplog, model, kv_cache_dtype=format)[1] == []
    assert "Checked the cache" in caplog.text


@SLOW
@pytest.mark.parametrize("format", QUANTIZED)
def test_keys_like_qwen2s_get_a_warning_unless_they_are_centred(tmp_path, caplog, format):
    model = with_key_bias(SMOL, tmp_path, {17: OUTLIERS})
    _, warnings = start(caplog, model, kv_cache_dtype=format)
    assert len(warnings) == format.startswith("fp8")
    for warning in warnings:
        assert "damages layer 17:" in warning
        assert setting(warning) == {"kv_cache_dtype": "int8"}


def large_keys(name, channels, folder):
    def change(tensors):
        tensors["h.0.attn.c_attn.bias"][768 + np.array(channels)] += 600

    if name == GPT2:
        return edited(GPT2, folder, change)
    return with_key_bias(SMOL, folder, {0: dict.fromkeys(channels, 600)})


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        pytest.param(GPT2, [0, 1, 2, 3]),
        pytest.param(GPT2, [5, 70, 333, 700], marks=SLOW),
        pytest.param(GPT2, [65, 200, 330, 645], marks=SLOW),
        pytest.param(SMOL, [0, 1, 2, 3], marks=SLOW),
        pytest.param(SMOL, [30, 31, 62, 63], marks=SLOW),
        pytest.param(SMOL, [31, 95, 127, 159], marks=SLOW),
    ],
)
def test_large_key_biases_do_no_silent_damage(tmp_path, caplog, name, channels):
    model = large_keys(name, channels, tmp_path)
    plain = load(model, kv_cache_dtype="float16")
    tokens = plain.get_tokenizer().encode(EVALUATION.read_text()[:4000])[:512]
    true = score(plain, tokens).mean()
    for format in ("fp8", "int8"):
        flags = {"kv_cache_dtype": format}
        for _ in range(2):
            llm, warnings = start(caplog, model, **flags)
            if warnings:
                assert "layer 0:" in warnings[0]
                flags |= setting(warnings[0])
            else:
                break
        assert not warnings
        assert abs(np.exp(true - score(llm, tokens).mean()) - 1) < 0.02, flags
