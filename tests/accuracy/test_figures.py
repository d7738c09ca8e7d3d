"""The accuracy of each format on SmolLM2, as KL from float32 Transformers.

`pytest tests/accuracy/test_figures.py -m "" -s` prints the figures.
"""

import functools
from pydoc_data.topics import topics

import numpy as np
import pytest
from accuracy.rig import (
    OUTLIERS,
    VERSION_1,
    Oracle,
    as_json,
    divergence,
    octavo,
    with_key_bias,
    with_large_keys,
)
from support import SMOL, load

from octavo.accuracy.texts import EVALUATION
from octavo.accuracy.watching import batches

SLOW = pytest.mark.exhaustive


@functools.cache
def encode(text):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(SMOL).encode(text, verbose=False)


def windows(count):
    return [encode(EVALUATION.read_text())[1024 * at : 1024 * (at + 1)] for at in range(count)]


class Meter:
    """Measures on the `last` positions of each sequence, or on all."""

    def __init__(self, model, sequences, last=0):
        oracle = Oracle(model)
        self._model, self._sequences = model, sequences
        self._true = [oracle.logprobs(each, last=last) for each in sequences]

    def __call__(self, **flags):
        """In millionths of a nat."""
        llm = load(self._model, skip_tokenizer_init=True, **flags)
        engine, found = llm._offline.engine, []
        for tokens, true in zip(self._sequences, self._true, strict=True):
            tokens = tokens[:-1]
            first = len(tokens) - len(true)
            logits = []
            for batch in batches(engine.plan, tokens, first):
                start, rows = batch.segments[0].start, engine.backend.inspect(batch).logits
                wanted = zip(rows, batch.logits_requests, strict=True)
                logits += [row for row, each in wanted if start + each.row >= first]
            for at in range(0, len(true), 64):
                found += list(1e6 * divergence(true[at : at + 64], np.array(logits[at : at + 64])))
        bits = engine.plan.kv_format.bits(engine.plan.config.specs)
        error = np.std(found) / len(found) ** 0.5
        print(f"\n{flags}, {bits:.2f} bits: {np.mean(found):,.0f} +- {error:,.0f}")
        return np.mean(found)


@pytest.fixture(scope="module")
def kl():
    return Meter(SMOL, windows(2))


def calibrated(model, bits, folder):
    status, _, err = octavo("calibrate", model, "--bits", bits, "--output", folder / "profile.json")
    assert status == 0, err
    return folder / "profile.json"


def test_the_formats_meet_their_bounds_on_one_window():
    kl = Meter(SMOL, windows(1))
    assert kl(kv_cache_dtype="int8") <= 260
    assert kl(kv_cache_profile=VERSION_1) <= 400


@SLOW
@pytest.mark.parametrize(
    ("format", "bound"),
    [("auto", 150), ("int8", 260), ("fp8", 5500), ("fp8_per_token_head", 5500), ("int4", 1500)],
)
def test_each_format_meets_its_bound(kl, format, bound):
    assert kl(kv_cache_dtype=format) <= bound


@SLOW
def test_e5m2_is_less_accurate_than_e4m3(kl):
    assert kl(kv_cache_dtype="fp8_e5m2") > 2 * kl(kv_cache_dtype="fp8_e4m3")


@SLOW
@pytest.mark.parametrize("model", [SMOL, SMOL.replace("135M", "360M")])
def test_four_bits_beat_fp8_on_prose_and_on_recall(model):
    _, fp8, int4 = as_json("eval", model, "--formats", "fp8,int4")["formats"]
    assert int4["planned_bits"] <= 4.7
    assert int4["kl"] <= 0.4 * fp8["kl"]
    assert int4["recall_kl"] <= fp8["recall_kl"]


@SLOW
def test_a_profile_beats_int8_keys_with_int4_values(tmp_path):
    flags = ["--formats", "k=int8,v=int4", "--kv-cache-profile", calibrated(SMOL, 6.5, tmp_path)]
    _, mixed, profile = as_json("eval", SMOL, "--max-tokens", 2048, *flags)["formats"]
    assert profile["kl"] <= 400e-6
    assert profile["kl"] / mixed["kl"] + profile["recall_kl"] / mixed["recall_kl"] < 2


@SLOW
def test_int8_needs_no_profile_for_a_few_very_large_key_channels(tmp_path):
    scaled = with_large_keys(SMOL, tmp_path / "scaled", {5: 16, 20: 64, 30: 256}, head_size=64)
    biased = with_key_bias(SMOL, tmp_path / "biased", {3: OUTLIERS, 17: OUTLIERS})
    flags = ["--max-tokens", 512, "--max-model-len", 512, "--dtype", "float32"]
    found = []
    for model in (SMOL, scaled, biased):
        _, int8, fp8 = as_json("eval", model, *flags, "--formats", "int8,fp8")["formats"]
        print(f"\n{model}: int8 {1e6 * int8['kl']:,.0f}, fp8 {1e6 * fp8['kl']:,.0f}")
        found.append([int8["kl"], int8["recall_kl"]])
    assert (np.array(found) <= 2 * np.array(found[0])).all()


@SLOW
def test_errors_at_position_8000_are_within_three_times_those_at_1000():
    # The same passage ends at each position, after part of Python's manual.
    passage, filler = windows(1)[0][:384], encode(topics["specialnames"] + topics["types"])
    near, far = (
        Meter(SMOL, [filler[: end - len(passage)] + passage], last=len(passage) - 1)
        for end in (1192, 8192)
    )
    choices = [{"kv_cache_dtype": name} for name in ("auto", "int8", "fp8", "int4")]
    for flags in [*choices, {"kv_cache_profile": VERSION_1}]:
        assert far(**flags) <= 3 * near(**flags), flags
