"""`--quantization int8`, `int4` and `fp8`, and made-up weights."""

import functools
import json
import shutil
import subprocess
import sys
from importlib.resources import files

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FORMATS, GRANITE, SMOL, greedy, load, random_tokens, score, transformers_score
from weights.made import EXACT, config_of, edit_tensors, matrices

from octavo.backends.reference.weights import dequantize
from octavo.checkpoint.rounding import quantize
from octavo.engine.offline import OfflineEngine
from octavo.graph.sharding import weight_table
from octavo.planning.prepare import prepare
from octavo.spec.batch import INSPECTED_TOKENS, Batch, LogitsRequest, Segment
from octavo.spec.formats import Encoding
from octavo.spec.options import EngineOptions
from octavo.spec.weights import WeightFormat

METHODS = ["int8", "int4", "fp8"]
TOKENS = random_tokens(40)
SMALL = {"kv_cache_memory_bytes": "8M"}
SCHEMES = [
    {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": True, "lm_head": True},
    {"quant_method": "fp8", "weight_block_size": [32, 48], "ignored_layers": ["layers.1.mlp"]},
]


def rounded(values, codes, group=32, importance=None):
    scales = Encoding.FLOAT32 if codes is Encoding.E4M3 else Encoding.BFLOAT16
    format = WeightFormat(codes, group, scales)
    return dequantize(quantize(values, format, importance), format)


@given(
    rows=st.integers(1, 5),
    columns=st.integers(1, 100),
    power=st.integers(-30, 30),
    seed=st.integers(0, 99),
)
def test_no_value_is_further_than_a_step_from_its_code(rows, columns, power, seed):
    random = np.random.default_rng(seed)
    values = (random.standard_t(3, (rows, columns)) * 10.0**power).astype(np.float32)
    peaks = np.maximum.reduceat(np.abs(values), np.arange(0, columns, 32), axis=1)
    peak = peaks.repeat(32, axis=1)[:, :columns]
    # Half a step, of a scale that is itself rounded. int4 may also clip, for a finer step.
    assert (np.abs(rounded(values, Encoding.INT8) - values) <= peak / 127 * 0.51).all()
    assert (np.abs(rounded(values, Encoding.INT4) - values) <= peak / 4).all()
    assert (np.abs(rounded(values, Encoding.E4M3) - values) <= abs(values) / 16 + peak / 4e5).all()


def test_fp8_codes_are_those_of_ml_dtypes():
    values = np.random.default_rng(0).normal(size=(300, 500)) * 2.0 ** np.arange(-18, 7).repeat(20)
    values = values.clip(-448, 448).astype(np.float32)
    values[:, :4] = 448, 17, 19, 17.000002  # a scale of 1, two ties, and what is just beyond one
    rows = quantize(values, WeightFormat(Encoding.E4M3, 500, Encoding.FLOAT32))
    assert rows.codes.tobytes() == values.astype(ml_dtypes.float8_e4m3fn).tobytes()


def test_the_search_of_int4_beats_scaling_by_the_largest_value():
    values = np.random.default_rng(0).normal(size=(3000, 32)).astype(np.float32)
    step = -np.take_along_axis(values, np.abs(values).argmax(1)[:, None], 1) / 8
    plain = np.clip(np.rint(values / step), -8, 7) * step
    error = np.square(rounded(values, Encoding.INT4) - values).mean()
    assert error < 0.93 * np.square(plain - values).mean()


def test_the_search_of_int4_favours_the_important_columns():
    values = np.random.default_rng(0).normal(size=(3000, 75)).astype(np.float32)
    important = np.isin(np.arange(75), (3, 40, 70))
    even, weighted = (
        np.square(rounded(values, Encoding.INT4, importance=each) - values).mean(axis=0)
        for each in (None, np.where(important, 16, 1).astype(np.float32))
    )
    assert (weighted[important] < 0.6 * even[important]).all()
    assert weighted[~important].mean() < 1.3 * even[~important].mean()


@pytest.mark.parametrize("codes", [Encoding.INT8, Encoding.INT4, Encoding.E4M3])
def test_zeros_stay_zeros_and_a_broken_group_stays_broken_and_alone(codes):
    values = np.ones((5, 64), np.float32)
    values[0], values[1], values[2, 3], values[3, 40] = 0, 1e-44, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        result = rounded(values, codes)
    assert not result[0].any()
    assert np.abs(result[1]).max() < 1e-38
    broken = ~np.isfinite(result).reshape(5, 2, 32).all(axis=2)
    assert np.argwhere(broken).tolist() == [[2, 0], [3, 1]]


@pytest.mark.parametrize("method", ["int8", "fp8"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_logprobs_are_transformers_on_the_rounded_weights(random_model, tmp_path, family, method):
    import torch

    def round_them(tensors):
        for key, tensor in tensors.items():
            table = any(word in key for word in ("embed", "wte", "lm_head"))
            if tensor.ndim == 1 or "wpe" in key or (table and method == "fp8"):
                continue
            rows = tensor.T if family == "gpt2" and not table else tensor
            codes = Encoding.E4M3 if method == "fp8" else Encoding(method)
            group = rows.shape[1] if method == "fp8" else 32
            rows.copy_(torch.tensor(rounded(rows.numpy(), codes, group)))

    folder = shutil.copytree(random_model(family), tmp_path / "rounded")
    edit_tensors(folder, round_them)
    ours = score(load(random_model(family), quantization=method, **EXACT | SMALL), TOKENS)
    np.testing.assert_allclose(ours, transformers_score(folder, TOKENS), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_int4_logprobs_are_transformers_on_the_weights_as_read(random_model, tmp_path, family):
    """Balancing changes norms and biases too, and `test_balance.py` checks it."""
    import torch

    model = random_model(family)
    config = config_of(model, "int4")
    read = matrices(model, config)

    def replace_them(tensors):
        names = {config.naming.source(key): key for key in tensors}
        for weight in weight_table(config):
            rows = torch.tensor(read[weight.key]).split([part.rows for part in weight.parts])
            for part, own in zip(weight.parts, rows, strict=True):
                tensors[names.pop(part.source)].copy_(own.T if weight.transposed else own)
        assert not names

    folder = shutil.copytree(model, tmp_path / "rounded")
    edit_tensors(folder, replace_them)
    ours = score(load(model, quantization="int4", **EXACT | SMALL), TOKENS)
    np.testing.assert_allclose(ours, transformers_score(folder, TOKENS), atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_int4_keeps_the_head_in_8_bits_and_a_table_that_is_only_looked_up_in_4(random_model, tied):
    model = random_model(tie_word_embeddings=tied)
    stored, read = (matrices(model, config_of(model, method)) for method in (None, "int4"))
    head, table = (Encoding.INT8, 64), (Encoding.INT4, 32)
    formats = {"embed_tokens": head} if tied else {"embed_tokens": table, "lm_head": head}
    for module, format in formats.items():
        key = None, f"{module}.weight"
        np.testing.assert_equal(read[key], rounded(stored[key], *format))


@pytest.mark.parametrize("cache", FORMATS)
@pytest.mark.parametrize("method", METHODS)
def test_an_answer_depends_on_its_request_alone_in_every_cache(random_model, method, cache):
    flags = SMALL | {"quantization": method, "kv_cache_dtype": cache}
    params = greedy(4, logprobs=0)
    [alone] = load(random_model(), **flags).generate(TOKENS, params)
    chunked = load(random_model(), max_num_batched_tokens=17, **flags)
    _, beside = chunked.generate([random_tokens(9, seed=1), TOKENS], params)
    assert alone.outputs == beside.outputs


@pytest.mark.parametrize(
    "method", ["int4", *(pytest.param(m, marks=pytest.mark.exhaustive) for m in ("int8", "fp8"))]
)
def test_two_ranks_give_the_logprobs_of_one(random_model, method):
    flags = EXACT | SMALL | {"quantization": method}
    with load(random_model(), tensor_parallel_size=2, **flags) as llm:
        shared = score(llm, TOKENS)
    np.testing.assert_allclose(shared, score(load(random_model(), **flags), TOKENS), atol=1e-4)


@pytest.mark.parametrize("dummy", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_values_depend_neither_on_the_ranks_nor_on_how_rows_are_read(random_model, method, dummy):
    folder = random_model()
    whole = matrices(folder, config_of(folder, method), dummy)
    for ranks in (2, 6):
        config = config_of(folder, method, ranks)
        np.testing.assert_equal(matrices(folder, config, dummy, step=37), whole)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dummy_weights_come_in_any_scheme(random_model, scheme):
    flags = {"load_format": "dummy", "hf_overrides": {"quantization_config": scheme}}
    ours, reference = (
        score(load(random_model(), device=device, **flags | EXACT | SMALL), TOKENS)
        for device in ("cpu", "reference")
    )
    assert len(set(ours)) > 30
    np.testing.assert_allclose(ours, reference, atol=1e-4)


def test_a_broken_row_fails_only_the_requests_that_meet_it(random_model, tmp_path):
    folder = shutil.copytree(random_model(), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][7].fill_(np.nan))
    outputs = load(folder, quantization="int8", **SMALL).generate([[1, 7], [1, 2]], greedy(3))
    assert [each.outputs[0].finish_reason for each in outputs] == ["error", "length"]


@functools.lru_cache(maxsize=1)
def float32_logprobs(model):
    import torch
    import transformers

    text = files("octavo.accuracy").joinpath("evaluation.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text[:9000]).input_ids[:1024]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return tokens, oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.mark.parametrize(
    ("model", "method", "most"),
    [
        pytest.param(SMOL, "int8 float32", 0.003, marks=pytest.mark.exhaustive),
        (SMOL, "int8", 0.0014 + 0.003),  # the weights' share, and that of rounding activations
        pytest.param(SMOL, "fp8", 0.03, marks=pytest.mark.exhaustive),
        pytest.param(SMOL, "int4", 0.12, marks=pytest.mark.exhaustive),
        pytest.param(SMOL.replace("135M", "360M"), "int4", 0.09, marks=pytest.mark.exhaustive),
        pytest.param(GRANITE, "int4", 0.09, marks=pytest.mark.exhaustive),
    ],
)
def test_the_divergence_from_float32(model, method, most):
    import torch

    tokens, expected = float32_logprobs(model)
    method, _, dtype = method.partition(" ")
    offline_engine = OfflineEngine(
        EngineOptions(
            model=model, quantization=method, dtype=dtype or "auto", kv_cache_memory_bytes="64M"
        )
    )
    offline_engine.start()
    blocks, size = (
        list(range(1, 1 + len(tokens) // offline_engine.plan.block_size)),
        INSPECTED_TOKENS,
    )
    logits_requests, logits = [LogitsRequest(row, 0) for row in range(size)], []
    for start in range(0, len(tokens), size):
        batch = Batch(
            tokens[start : start + size], [Segment(start, size, [blocks])], logits_requests
        )
        logits.append(torch.tensor(offline_engine.engine.backend.inspect(batch).logits))
    divergence = (expected.exp() * (expected - torch.cat(logits).log_softmax(-1))).sum(-1).mean()
    mib = offline_engine.plan.weights_bytes / 2**20
    print(f"{model} in {method}: {divergence:.5f} nats in {mib:.1f} MiB")
    assert 0 < divergence <= most


def test_smollm2_in_int4_takes_at_most_86_mib():
    _, plan = prepare(EngineOptions(model=SMOL, device="cpu", quantization="int4"))
    assert plan.weights_bytes <= 86 * 2**20


LOADING = """
import json, re, sys
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions
from octavo.distributed.launch import launch
import octavo.backends.cpu.backend, octavo.checkpoint.tensors

def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

options = EngineOptions(model=sys.argv[1], quantization=sys.argv[2])
source, plan = prepare(options)
before = status("VmRSS")
backend = launch(options, plan, source)
print(json.dumps([status("VmRSS") - before, status("VmHWM") - before]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("method", ["int4", pytest.param("int8", marks=pytest.mark.exhaustive)])
def test_loading_takes_the_planned_memory_and_little_more(method):
    done = subprocess.run([sys.executable, "-c", LOADING, SMOL, method], capture_output=True)
    assert done.returncode == 0, done.stderr
    held, peak = json.loads(done.stdout)
    planned = prepare(EngineOptions(model=SMOL, quantization=method))[1].weights_bytes
    assert planned <= held <= peak <= planned + 32 * 2**20  # of 257 MiB in 16 bits
