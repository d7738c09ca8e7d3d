"""The accuracy of each format on SmolLM2, as KL from float32 Transformers.

`pytest tests/accuracy/test_figures.py -m "" -s` prints the figures that the manual gives.
"""

import functools
import json
from pydoc_data.topics import topics

import numpy as np
import pytest
from accuracy.rig import OUTLIERS, VERSION_1, Oracle, divergence, octavo, with_key_bias
from support import SMOL, load

from octavo.accuracy.texts import EVALUATION
from octavo.spec.batch import Batch, LogitsRequest, Segment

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
            for start in range(0, len(tokens), 64):
                rows = tokens[start : start + 64]
                blocks = list(range(1, 2 + (start + len(rows) - 1) // engine.plan.block_size))
                logits_requests = [
                    LogitsRequest(row, 0) for row in range(len(rows)) if start + row >= first
                ]
                batch = Batch(rows, [Segment(start, len(rows), [blocks])], logits_requests)
                if logits_requests:
                    logits = engine.backend.inspect(batch).logits
                    found += list(1e6 * divergence(true[: len(logits_requests)], logits))
                    true = true[len(logits_requests) :]
                else:
                    engine.backend.submit(batch)()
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
    assert kl(kv_cache_profile=VERSION_1) <= 3500


@SLOW
@pytest.mark.parametrize(
    ("format", "bound"),
    [("auto", 150), ("int8", 260), ("fp8", 5500), ("fp8_per_token_head", 5500), ("int4", 30000)],
)
def test_each_format_meets_its_bound(kl, format, bound):
    assert kl(kv_cache_dtype=format) <= bound


@SLOW
def test_e5m2_is_less_accurate_than_e4m3(kl):
    assert kl(kv_cache_dtype="fp8_e5m2") > 2 * kl(kv_cache_dtype="fp8_e4m3")


@SLOW
def test_a_profile_beats_int8_keys_with_int4_values(kl, tmp_path):
    found = kl(kv_cache_profile=calibrated(SMOL, 6.5, tmp_path))
    assert found <= 3500
    assert found < kl(kv_cache_dtype="k=int8,v=int4")


@SLOW
def test_a_profile_finds_two_layers_with_large_keys(tmp_path):
    model = with_key_bias(SMOL, tmp_path, {3: OUTLIERS, 17: OUTLIERS})
    path = calibrated(model, 8.75, tmp_path)
    wide = {each["layer"] for each in json.loads(path.read_text())["layers"] if "16" in each["k"]}
    assert wide >= {3, 17}
    kl = Meter(model, windows(2))
    assert kl(kv_cache_profile=path) <= kl(kv_cache_dtype="int8") / 2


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
