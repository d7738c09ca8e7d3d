"""Real models, as users run them. These need the whole installation, and skip without it."""

import os
import sys

import numpy as np
import pytest
from gpu import rig

from octavo import OctavoError
from octavo.backends.gpu import backend
from octavo.spec.rank import Rank


def device(chip):
    return {"device": rig.KIND} if rig.PRESENT else {"device": chip, "interpret": True}


@pytest.fixture
def support():
    for module in ("transformers", "octavo.backends.cpu._detect"):
        pytest.importorskip(module)
    support = pytest.importorskip("support")
    cached = pytest.importorskip("huggingface_hub").try_to_load_from_cache
    if rig.PRESENT and not isinstance(cached(support.SMOL, "model.safetensors"), str):
        pytest.skip("needs SmolLM2, which is not downloaded for a GPU's sake")
    return support


@pytest.mark.parametrize(
    ("flags", "tokens", "tolerance"),
    [
        ({"dtype": "float32", "hf_overrides": {"num_hidden_layers": 2}}, 2, 1e-3),
        pytest.param({"dtype": "float32"}, 2, 1e-3, marks=pytest.mark.exhaustive),
        # The CPU's matmuls are finer than bfloat16.
        pytest.param({"kv_cache_dtype": "int8"}, 3, 0.15, marks=pytest.mark.exhaustive),
    ],
)
def test_smollm2_matches_the_cpu(support, flags, tokens, tolerance):
    found = []
    for where in ({"device": "cpu"}, device("h100")):
        with support.load(support.SMOL, **flags, **where) as llm:
            params = support.greedy(tokens, logprobs=0, prompt_logprobs=0)
            [output] = llm.generate("One, two, three,", params)
        [choice] = output.outputs
        found.append((choice.text, support.prompt_scores(output) + support.answer_scores(choice)))
    (text, scores), (our_text, our_scores) = found
    assert our_text == text
    np.testing.assert_allclose(our_scores, scores, atol=tolerance)


def test_a_repeated_request_with_fp8_on_a_gpu_that_has_none(support, monkeypatch):
    for module in ("fastapi", "uvicorn", "openai", "psutil", "prometheus_client"):
        pytest.importorskip(module)
    from server import harness

    where = ["--device", rig.KIND] if rig.PRESENT else ["--device", "w7900", "--interpret"]
    flags = ["--enable-prefix-caching", "--kv-cache-dtype", "fp8", "--max-model-len", 34]
    flags += ["--num-gpu-blocks-override", 8]
    flags += ["--served-model-name", "Qwen 2.5 72B", "--enable-prompt-tokens-details"]
    start = [sys.executable, "-m", "octavo.entrypoints.openai.api_server", "--model"]
    monkeypatch.setattr(harness, "ENVIRONMENT", os.environ)  # its own hides PyTorch
    with harness.Server(*harness.TINY, *flags, *where, start=start) as server:
        first, second = (server.chat(logprobs=True) for _ in range(2))
    assert first.choices[0].message.content == second.choices[0].message.content
    assert first.usage.completion_tokens > 0
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 32]


@pytest.mark.parametrize(("package", "version"), [("triton", "3.5.1"), ("torch", "2.8.0+cu128")])
def test_an_old_or_missing_package_is_named(monkeypatch, package, version):
    plan = rig.plan_for(rig.config())
    monkeypatch.setattr(f"{package}.__version__", version)
    with pytest.raises(
        OctavoError, match=rf"{package} .* or newer, but {version[:5]}.*octavo\[gpu"
    ):
        backend.create(plan, Rank.whole(plan))
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(OctavoError, match="cannot be imported"):
        backend.create(plan, Rank.whole(plan))
