"""A block is found only under all that its bits depend on, and under any size of engine."""

import os
import shutil
import sys
from dataclasses import replace

import pytest
from accuracy.rig import edited
from accuracy.test_scales import SCHEME, with_tensors
from lora.rig import make
from speculation.test_models import Headed
from support import edit_json
from tiers.rig import PROMPT, ask, once, start

from octavo import OctavoError
from octavo.backends.cpu import kernels
from octavo.distributed import fingerprint
from octavo.engine import start as starting
from octavo.engine.persistence import Persistence

slow = pytest.mark.exhaustive
BASE = {"dtype": "bfloat16", "kv_cache_dtype": "int8"}


@pytest.fixture(scope="module")
def model(random_model):
    return random_model()


@pytest.fixture(scope="module")
def _stored(model, tmp_path_factory):
    once(model, folder := tmp_path_factory.mktemp("kv"), **BASE)
    return folder


@pytest.fixture
def folder(_stored, tmp_path):
    return shutil.copytree(_stored, tmp_path / "kv")


def hit(model, folder, **flags):
    return once(model, folder, **BASE | flags)[0]


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "float16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_dtype": "k=int8,v=fp8"},
        {"kv_cache_dtype_skip_layers": [1]},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 9.0}}},
        {"load_format": "dummy"},
        {"device": "reference"},
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=slow),
    ],
    ids=str,
)
def test_another_setup_misses(model, folder, flags):
    assert hit(model, folder, **flags) == 0


def test_another_block_size_misses(model, folder):
    """The hash of a block of 32 differs anyway, so this looks at what it could find."""
    for size, entries in (16, 12), (32, 0):
        with start(model, folder, **BASE, block_size=size) as llm:
            assert llm._offline.engine.tiers.disk.entries == entries


def test_each_instruction_set_has_its_own(model, folder):
    best, *others = kernels.supported()
    assert hit(model, folder, cpu_isa=best) == 192
    assert [hit(model, folder, cpu_isa=each) for each in others[-1:]] == [0] * bool(others)


def test_sizes_drafts_and_the_model_s_place_do_not_count(model, folder, tmp_path):
    flags = {"cpu_threads": 2, "max_num_seqs": 3, "max_model_len": 256, "seed": 5}
    flags |= {"speculative_config": "none", "scheduling_policy": "priority"}
    flags |= {"kv_cache_dir_size": "1G", "num_gpu_blocks_override": 20}
    flags |= {"enable_chunked_prefill": False, "max_num_batched_tokens": 256}
    assert hit(shutil.copytree(model, tmp_path / "moved"), folder, **flags) == 192


@slow
def test_an_mtp_head_does_not_count(random_model, tmp_path):
    model, folder = Headed(random_model, "deepseek_v3", tmp_path).folder, tmp_path / "kv"
    _, answer = once(model, folder, speculative_config="none")
    assert once(model, folder, speculative_config={"method": "mtp"}) == (192, answer)


def test_weights_are_known_by_all_their_content_and_read_once(model, folder, tmp_path, monkeypatch):
    """One bit changes in place, far from any first row, and the file keeps its size and time."""
    copy, read, digest = shutil.copytree(model, tmp_path / "copy"), [], fingerprint._digest
    file = copy / "model.safetensors"
    monkeypatch.setattr(fingerprint, "_digest", lambda at: read.append(at) or digest(at))
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 10**15)
    assert (hit(copy, folder), hit(copy, folder), read.count(file)) == (192, 192, 2)
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    assert (hit(copy, folder), hit(copy, folder), read.count(file)) == (192, 192, 3)
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 8 * 4] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hit(copy, folder) == 0


def test_weights_that_are_replaced_while_they_load_are_refused(model, tmp_path, monkeypatch):
    copy, launch = shutil.copytree(model, tmp_path / "copy"), starting.launch

    def replaced(*arguments):
        backend = launch(*arguments)
        edited(model, tmp_path / "new", lambda tensors: tensors["model.norm.weight"].fill(1))
        os.replace(tmp_path / "new/model.safetensors", copy / "model.safetensors")
        return backend

    monkeypatch.setattr(starting, "launch", replaced)
    with pytest.raises(OctavoError, match="changed while it was loaded"):
        start(copy, tmp_path / "kv")


def test_dummy_weights_are_the_same_at_each_start(model, tmp_path):
    cold, answer = once(model, tmp_path, load_format="dummy")
    assert (cold, once(model, None, load_format="dummy", seed=3)[1]) == (0, answer)
    assert once(model, tmp_path, load_format="dummy", seed=3) == (192, answer)


def test_other_static_scales_miss(model, tmp_path):
    for scale, wanted in (0.01, 0), (0.02, 0), (0.01, 192):
        scales = {"k_scale": scale, "v_scale": 0.01}
        own = with_tensors(model, tmp_path / "model", scales, 2, quantization_config=SCHEME)
        assert hit(own, tmp_path / "kv", kv_cache_dtype="fp8") == wanted


def test_other_key_statistics_miss(model, folder, monkeypatch):
    def shifted(self, plan, backend, open=Persistence.open):
        mean, balance = own = plan.key_statistics[1]
        changed = plan.key_statistics | {1: own._replace(mean=balance, balance=mean)}
        return open(self, replace(plan, key_statistics=changed), backend)

    monkeypatch.setattr(Persistence, "open", shifted)
    assert hit(model, folder) == 0


def test_other_code_misses(model, folder, tmp_path, monkeypatch):
    (tmp_path / "more").mkdir()
    package = sys.modules["octavo"]
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / "more")])
    assert hit(model, folder) == 192
    (tmp_path / "more/_kernels.so").write_text("another build")
    assert hit(model, folder) == 0


def test_another_processor_misses(model, folder, monkeypatch):
    monkeypatch.setattr(fingerprint, "_processor", lambda: ["another"])
    assert hit(model, folder) == 0


def test_salts_and_adapters_have_their_own(model, tmp_path):
    adapter = make(model, tmp_path / "adapter").request

    def hits(*salts):
        with start(model, tmp_path / "kv", enable_lora=True) as llm:
            prompts = [{"prompt_token_ids": PROMPT, "cache_salt": salt} for salt in salts]
            return [ask(llm, p, lora_request=each) for p in prompts for each in (None, adapter)]

    first = hits("a")
    assert [count for count, _ in first] == [0, 0]
    assert hits("b", "a") == [*first, *((192, answer) for _, answer in first)]
    edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=8)
    assert [count for count, _ in hits("a")] == [192, 0]
