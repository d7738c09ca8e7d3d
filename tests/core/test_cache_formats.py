import logging

import numpy as np
import pytest
from support import DTYPES, FORMATS, greedy, load, random_tokens, score

from octavo import OctavoError
from octavo.backends.cpu import kernels


def gap(model, tokens, **flags):
    """The mean distance between the CPU's logprobs and the reference's."""
    ours = score(load(model, **flags), tokens)
    return np.abs(ours - score(load(model, **flags | {"device": "reference"}), tokens)).mean()


@pytest.mark.parametrize("format", [*FORMATS, "auto", "fp8", "int8_per_token_head"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_format_works_with_every_dtype_on_an_odd_gpt2(random_model, dtype, format):
    model, flags = random_model("gpt2"), {"dtype": dtype, "kv_cache_dtype": format}
    for device in ("cpu", "reference"):
        choice = load(model, device=device, **flags).generate("token_0", greedy(5))[0].outputs[0]
        assert choice.text == "".join(f" token_{token}" for token in choice.token_ids)
        assert len(choice.token_ids) == 5
    # With bfloat16 weights the CPU may round activations too, which the reference never does.
    assert gap(model, random_tokens(70), **flags) < (0.03 if dtype == "bfloat16" else 1e-3)


@pytest.mark.parametrize("group", [1, 3, 7])
@pytest.mark.parametrize("head_size", [48, 80, 96, 100, 256])
def test_any_head_shape_matches_the_reference(random_model, head_size, group):
    heads = {"num_attention_heads": 2 * group, "head_dim": head_size}
    model = random_model(hidden_size=42, num_hidden_layers=1, **heads)
    for format in FORMATS:
        flags = {"dtype": "float32", "kv_cache_dtype": format, "skip_tokenizer_init": True}
        assert gap(model, random_tokens(40), **flags) < 1e-3, format


@pytest.mark.parametrize("isa", kernels.supported())
@pytest.mark.parametrize("format", FORMATS)
def test_stale_bytes_in_free_blocks_change_nothing(random_model, format, isa):
    flags = {"kv_cache_dtype": format, "cpu_isa": isa, "skip_tokenizer_init": True}
    used, params = load(random_model(), num_gpu_blocks_override=16, **flags), greedy(4, logprobs=2)
    for memory in used._offline.engine.backend.cache.memory:
        memory[:] = 0xFF
    for turn in range(28):  # each leaves three blocks cached, so the pool wraps five times
        prompts = [random_tokens(count, seed=100 * turn + count) for count in (5, 17, 33)]
        fresh = load(random_model(), **flags).generate(prompts, params)
        assert [x.outputs for x in used.generate(prompts, params)] == [x.outputs for x in fresh]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_eight_bits_take_half_the_bytes_and_the_log_says_so(random_model, device, caplog):
    model, sizes = random_model(head_dim=64), {}
    for format in ("bfloat16", "fp8", "int8", "int4"):
        with caplog.at_level(logging.INFO, "octavo"):
            llm = load(model, device=device, kv_cache_dtype=format, num_gpu_blocks_override=99)
        sizes[format] = llm._offline.engine.backend.cache_report().bytes
    values = 100 * 16 * 2 * 2 * 2 * 64  # blocks, tokens, layers, K and V, heads, channels
    # Two groups of 8-bit copies bring 99 blocks each. The reference has room for both kinds in one.
    int4 = values * 298 / 100 * (4.5 + 8.25 / 2 * (device == "reference")) / 8
    assert sizes == {"bfloat16": 2 * values, "fp8": values, "int8": values * 8.25 / 8, "int4": int4}
    assert "KV cache: fp8_e4m3, 1,584 tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("fp8_5m2", "did you mean fp8_e5m2"),
        ("fp8_inc", "Gaudi.*nearest format here is fp8"),
        ("fp8_ds_mla", "DeepSeek"),
        ("nvfp4", "nearest format here is int4"),
    ],
)
def test_other_formats_are_refused_with_the_nearest(name, fix):
    with pytest.raises(OctavoError, match=fix):
        load("unused", kv_cache_dtype=name)
