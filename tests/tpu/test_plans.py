"""Pages, tiles and buckets, and what is refused. Nothing here compiles."""

import json
import re
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tpu.rig import ENCODINGS, LARGE, LLAMA_8B, TPUS, heads, plan_for, python

from octavo import LLM
from octavo.backends.tpu import backend, cache, layers, layout, packing
from octavo.cli.main import main
from octavo.spec.devices import GIB
from octavo.spec.errors import OctavoError
from octavo.spec.plan import Compiled
from octavo.spec.rank import Rank


def _create(plan):
    return backend.create(plan, Rank.whole(plan))


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 2}))
    return tmp_path


@pytest.mark.parametrize("kv_heads", [1, 3, 8])
@pytest.mark.parametrize("size", [64, 128, 192, 256, 512])
def test_the_cache_is_not_padded_for_any_number_of_heads(kv_heads, size):
    def bits(name):
        settings = heads(kv_heads, kv_heads, size) | {"num_hidden_layers": 2}
        plan = plan_for("tpu-v6e", settings, kv_cache_dtype=name)
        return 8 * plan.block_bytes / (plan.block_size * 4 * kv_heads * size)

    assert [bits("fp8"), bits("k=bfloat16,v=fp8"), bits("int4")] == [8, 12, 4.5]
    assert bits("int8") == pytest.approx(8 + 16 / size * (kv_heads + kv_heads % 2) / kv_heads)


@pytest.mark.parametrize(
    ("length", "seqs", "page"),
    [(1024, 256, 32), (8192, 256, 32), (16384, 256, 64), (32768, 256, 128), (8192, 1024, 64)],
)
def test_the_copies_overlie_int4_and_choose_its_page(length, seqs, page):
    plan = plan_for("tpu-v6e", kv_cache_dtype="int4", max_model_len=length, max_num_seqs=seqs)
    assert (plan.block_size, list(cache.shapes(plan))) == (page, ["integers"])
    assert plan.block_bytes == page * 32 * 2 * 8 * 128 * 4.5 / 8
    assert plan.kv_bits <= 4.7 or length < 8192 or seqs > 256
    _, segments = packing.blank_tokens(plan, layout.buckets(plan)[-1])
    assert sum(4 * each.shape[-1] for each in segments) < 2**20  # of scalar memory


def test_no_length_is_advised_where_none_would_fit():
    with pytest.raises(OctavoError, match=r"Pass --max-num-seqs \d+\.$"):
        layout.block_size(None, 8192, 30000)


def test_a_page_is_not_so_small_that_its_scales_are_mostly_padding():
    plan = plan_for("tpu-v6e", kv_cache_dtype="int4", max_model_len=8192, tensor_parallel_size=8)
    assert (plan.block_size, plan.block_bytes) == (64, 64 * 32 * 2 * 128 * 4.5 / 8)


@given(
    st.sampled_from(TPUS),
    st.builds("k={},v={}".format, st.sampled_from(ENCODINGS), st.sampled_from(ENCODINGS)),
    st.tuples(st.integers(1, 16), st.integers(1, 40), st.integers(32, 128)),
)
def test_tiles_are_found_for_any_heads_and_do_not_depend_on_the_length(chip, name, shape):
    group, kv_heads, half = shape
    settings, flags = heads(group * kv_heads, kv_heads, 2 * half), {"kv_cache_dtype": name}
    short, long = (
        plan_for(chip, settings, max_model_len=n, block_size=256, **flags) for n in (300, 65536)
    )
    assert short.tiles == long.tiles
    assert kv_heads % long.tiles.heads == 0
    assert long.tiles.limit_bytes < long.device.on_chip_bytes


def test_mxfp4_experts_stay_packed():
    plan = plan_for("tpu-v6e", model=LARGE["gpt-oss-20b"][0])
    experts, tables = 24 * 32 * 3 * 2880**2, 2 * 201088 * 2880
    assert experts * 4.5 / 8 + 2 * tables < plan.weights_bytes < 14 * GIB


@pytest.mark.parametrize(("name", "ranks"), [("bfloat16", 2), ("int4", 4), ("bfloat16", 16)])
def test_groups_with_heads_of_256_and_of_512_overlie(name, ranks):
    flags = {"kv_cache_dtype": name, "tensor_parallel_size": ranks, "max_model_len": 32768}
    plan = plan_for("tpu-v6e", model=LARGE["gemma-4-31b-nvfp4"][0], **flags)
    bits, widths = (
        {"bfloat16": 16, "int4": 4.5}[name],
        (16 * 256 // ranks, 512 * max(4 // ranks, 1)),
    )
    largest = max(len(x.layers) * widths[not x.window] for x in plan.groups if not x.fine)
    assert plan.block_bytes == plan.block_size * 2 * largest * bits / 8
    [store] = cache.shapes(plan).values()
    assert 0 <= sum(4 * each.size for each in store if each is not None) - plan.cache_bytes < 2**15


def test_layers_with_their_own_embeddings_and_with_shared_caches_are_few_kinds():
    settings = {"num_hidden_layers": 24, "num_kv_shared_layers": 12, "enable_moe_block": False}
    settings["hidden_size_per_layer_input"] = 64
    plan = plan_for("tpu-v6e", settings, LARGE["gemma-4-26b-a4b"][0])
    assert layers.kinds_of(plan) == ([0] * 5 + [5]) * 2 + ([12] * 5 + [17]) * 2


@given(st.integers(1, 9000), st.integers(1, 600))
def test_every_step_has_a_bucket_that_is_whole_tiles(tokens, seqs):
    plan = plan_for("tpu-v5p", max_num_batched_tokens=tokens, max_num_seqs=seqs)
    buckets = layout.buckets(plan)
    assert buckets[-1].tokens >= tokens
    assert buckets[-1].requests == plan.max_num_seqs
    assert all(each.tokens % min(plan.tiles.queries, each.tokens) == 0 for each in buckets)
    assert plan.max_num_seqs * plan.max_model_len // plan.block_size * 4 < 2**20


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("plan --device tpu-v6e --block-size 16", "--block-size 256 or --max-num-seqs 27 or"),
        ("plan --device tpu-v6e --block-size 48", "power of two from 16 on a TPU. Pass 64"),
        ("plan --device tpu-v4 --block-size 4096", "vector memory"),
        ("plan --device tpu-v6e --kv-cache-dtype fp8_5m2", "did you mean fp8_e5m2"),
        ("plan --device cpu --compile", "--compile is for"),
        ("plan --device tpu-v6e -pp 2 --compile", "Leave out --pipeline-parallel-size"),
        ("serve --port 0 --interpret", "such as --device"),
        ("serve --port 0 --device tpu-v6e", "add --interpret"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(llama, capsys, flags, words):
    command, *rest = flags.split()
    assert main([command, str(llama), *rest]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("jax", "words"),
    [(None, "cannot be imported"), (SimpleNamespace(__version__="0.4.38"), "0.4.38 is installed")],
)
def test_a_missing_or_old_jax_is_named_before_weights_are_sought(llama, monkeypatch, jax, words):
    monkeypatch.setitem(sys.modules, "jax", jax)
    with pytest.raises(OctavoError, match=rf'needs jax 0.10.2 .*{words}.*pip install .*"octavo\['):
        LLM(llama, device="tpu-v6e", interpret=True, skip_tokenizer_init=True)


@pytest.mark.parametrize("start", [_create, backend.compile_absent])
@pytest.mark.parametrize("version", [None, "0.0.9"])
def test_a_missing_or_old_libtpu_is_named(monkeypatch, start, version):
    def installed(package):
        if version is None:
            raise metadata.PackageNotFoundError(package)
        return version

    monkeypatch.setattr(metadata, "version", installed)
    with pytest.raises(OctavoError, match=rf"needs libtpu 0.0.42 .*{version or 'not inst'}.*pip"):
        start(plan_for("tpu-v6e"))


def test_the_compilers_figures_stand_beside_the_plans(llama, monkeypatch, capsys):
    figures = Compiled("a step", 3 * 2**20, 48 * 2**20, 5 * 2**30, 0, 0)
    monkeypatch.setattr(backend, "compile_absent", lambda plan: [figures])
    assert main(["plan", str(llama), "--device", "tpu-v6e", "--compile"]) == 0
    text = capsys.readouterr().out
    peak = re.search(r"Peak +(.*)", text)[1]
    assert re.search(rf"a step +3 MiB of 48 MiB +5.00 GiB of {peak}\n", text)


def test_more_ranks_than_devices_are_refused():
    import jax

    count = len(jax.devices())  # which fixes their number
    with pytest.raises(OctavoError, match=f"has {count} devices. Set JAX_NUM_CPU_DEVICES=16"):
        _create(plan_for("tpu-v6e", tensor_parallel_size=16, interpret=True))


def test_a_chip_that_jax_cannot_use_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda package: "0.0.42")
    with pytest.raises(OctavoError, match="JAX cannot use the TPU"):
        _create(plan_for("tpu-v6e"))  # JAX_PLATFORMS is cpu, so libtpu is not loaded


def test_planning_for_the_server_does_not_import_jax(llama):
    code = (
        "import sys, octavo.cli.serve, octavo.cli.plan, octavo.planning.prepare as start;"
        "start.prepare(start.EngineOptions(sys.argv[1], device='tpu-v6e', interpret=True));"
        "print('jax' in sys.modules)"
    )
    assert python("-c", code, llama).stdout == "False\n"
