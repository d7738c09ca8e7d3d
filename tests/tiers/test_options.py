"""The tiers in a plan, and what is refused."""

from dataclasses import replace

import pytest
from accuracy.rig import as_json, octavo, refusal
from support import SMOL
from tiers.rig import start

from octavo import OctavoError
from octavo.planning import host
from octavo.planning.prepare import prepare
from octavo.server.batch.settings import settings_of
from octavo.server.core.options import ApiOptions
from octavo.spec.options import EngineOptions

GIB = 2**30
TOKEN = 30 * 3 * 64 * 2 * 2  # SmolLM2's bytes at 16 bits
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def test_the_plan_shows_both_and_makes_no_folder(tmp_path):
    flags = [SMOL, "--device", "h100", "--kv-offloading-size", 2.5, "--kv-cache-dir-size", "5G"]
    flags += ["--kv-cache-dir", folder := tmp_path / "kv"]
    tiers = as_json("plan", *flags)["tiers"]
    assert (tiers["offloading_bytes"], tiers["dir_bytes"]) == (2.5 * GIB, 5 * GIB)
    assert tiers["offloading_tokens"] == pytest.approx(2.5 * GIB / TOKEN, rel=1e-3)
    assert tiers["dir_tokens"] == pytest.approx(5 * GIB / TOKEN, rel=1e-3)
    assert 2.5 * GIB < tiers["host_bytes"] < 2.7 * GIB
    line = f"Tiers     up to {tiers['offloading_tokens']:,} tokens in 2.50 GiB of host memory, and "
    assert line in octavo("plan", *flags)[1]
    assert not folder.exists()


def test_on_a_cpu_the_peak_counts_the_disk_and_offloading_has_no_effect(caplog):
    flags = ["plan", SMOL, "--device", "cpu", "--kv-cache-memory-bytes", "1G"]
    plain, tiered = as_json(*flags), as_json(*flags, "--kv-cache-dir", "kv")
    assert tiered["peak_bytes"] - plain["peak_bytes"] == tiered["tiers"]["host_bytes"] > 0
    line = as_json(*flags, "--kv-offloading-size", 4000, "--no-enable-prefix-caching")
    assert (line["tiers"], line["peak_bytes"]) == (None, plain["peak_bytes"])
    assert "Without effect here: --kv-offloading-size" in caplog.text


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (f"{SMOL} --kv-cache-dir kv --no-enable-prefix-caching", "Pass --enable-prefix-caching"),
        (
            f"{SMOL} --device h100 --kv-offloading-size 1 --no-enable-prefix-caching",
            "or leave --kv-offloading-size out",
        ),
        (f"{ENCODER} --kv-cache-dir kv", "has no KV cache. Leave --kv-cache-dir out"),
        (f"{SMOL} --kv-cache-dir-size 1G", "Name one with --kv-cache-dir"),
        (f"{SMOL} --kv-cache-dir kv --kv-cache-dir-size 1M --device cpu", "Pass 2M at the very"),
        (f"{SMOL} --kv-cache-dir kv --kv-cache-dir-size 50", "must be at least 1048576"),
        (f"{SMOL} --kv-offloading-size -1", "--kv-offloading-size must be above 0"),
        (f"{SMOL} --kv-offloading-size 8G", "--kv-offloading-size must be a number"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(words, fix):
    assert fix in refusal("plan", *words.split())


def test_offloading_must_fit_the_host(monkeypatch):
    machine = replace(host.cpu(), free_bytes=3 * GIB)
    monkeypatch.setattr(host, "cpu", lambda: machine)
    options = EngineOptions(SMOL, device="h100", interpret=True, max_model_len=256)
    with pytest.raises(OctavoError, match=r"3\.00 GiB are free. Pass 3 or less"):
        prepare(replace(options, kv_offloading_size=8))
    assert prepare(replace(options, kv_offloading_size=3))[1].offload_bytes == 3 * GIB


def test_a_bad_folder_is_refused_before_the_weights_load(random_model, tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(OctavoError, match="it is a file"):
        start(random_model(), tmp_path / "file")
    assert "Loaded" not in caplog.text


def test_a_batch_resumes_with_or_without_them():
    plain = EngineOptions(SMOL)
    tiered = replace(plain, kv_cache_dir="kv", kv_cache_dir_size=GIB, kv_offloading_size=1)
    assert settings_of(ApiOptions(), tiered) == settings_of(ApiOptions(), plain)
