"""Steps as JAX hands them to a TPU's compiler, with the kernels in Mosaic. That needs no libtpu."""

import re
from dataclasses import replace

import jax
import pytest
from graph.varied import as_encoder, with_slots
from jax._src.pallas.mosaic import tpu_info
from models.large import HYBRIDS
from tpu.rig import LARGE, LLAMA_8B, OTHER_EXPERTS, case, plan_for

from octavo.backends.tpu import attention, cache, matmul, recurrence
from octavo.backends.tpu.step import Programs
from octavo.models import read_config
from octavo.planning.planner import make_plan
from octavo.spec.devices import CHIPS
from octavo.spec.options import EngineOptions

KINDS = {
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "v7x": "TPU7x",
}


def _operations(operation):
    for region in operation.regions:
        for block in region:
            for each in block:
                yield each.operation
                yield from _operations(each.operation)


def _lower(monkeypatch, plan, bucket):
    programs, lower = Programs(plan, jax.devices()[: plan.ranks]), jax.stages.Traced.lower
    chip = tpu_info.chip_version_from_device_kind(KINDS[plan.device.isa])
    with monkeypatch.context() as patch:
        patch.setattr(tpu_info, "get_tpu_info", lambda: tpu_info.get_tpu_info_for_chip(chip, 1))
        patch.setattr(jax.stages.Traced, "lower", lambda x: lower(x, lowering_platforms=("tpu",)))
        patch.setattr(jax.stages.Lowered, "compile", lambda lowered, options: lowered)
        return programs, programs.step(programs.buckets[bucket])


@pytest.mark.parametrize(
    ("chip", "name", "ranks"),
    [
        case("v6e", "fp8", 1, quick=True),
        *[case(chip, "k=int8,v=int4", 2, quick=chip == "v6e") for chip in KINDS],
    ],
)
def test_a_long_step_updates_pages_and_scatters_only_its_decodes(monkeypatch, chip, name, ranks):
    flags = {"kv_cache_dtype": name, "max_model_len": 8192, "tensor_parallel_size": ranks}
    flags["block_size"] = None if name == "fp8" else 32
    plan = plan_for(f"tpu-{chip}", max_num_batched_tokens=2048, max_num_seqs=256, **flags)
    programs, lowered = _lower(monkeypatch, plan, -1)
    text = lowered.as_text()
    assert "tpu_custom_call" in text
    donated = re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text)
    assert len(donated) == len(jax.tree.leaves(programs.state))

    stores, updates = [list(x.shape) for x in jax.tree.leaves(cache.shapes(plan))], set()
    for each in _operations(lowered.compiler_ir().operation):
        if len(each.results) == 1 and getattr(each.results[0].type, "shape", None) in stores:
            kind = each.name.removeprefix("stablehlo.")
            assert kind in ("scatter", "dynamic_update_slice")
            updates.add((kind, each.operands[2 if kind == "scatter" else 1].type.shape[0]))
    # Keys and values of one format share a scatter. An update is one page, and beside int4's, a
    # page of int8 is two slabs.
    scatters, slabs = ([512], [1]) if name == "fp8" else ([256, 512, 1024], [1, 2])
    assert updates == {("scatter", n) for n in scatters} | {
        ("dynamic_update_slice", n) for n in slabs
    }


def _assert_only_the_kernel_reads_packed_stacks(programs, lowered):
    stacks = [getattr(each, "codes", None) for each in programs.parameters.layers.values()]
    ranks = programs.mesh.size
    unread = {(len(each) // ranks, *each.shape[1:]) for each in stacks if each is not None}
    shapes = set(unread)
    assert shapes
    for each in _operations(lowered.compiler_ir().operation):
        read = shapes & {tuple(getattr(x.type, "shape", ())) for x in each.operands}
        if read and each.name == "stablehlo.custom_call":
            assert each.attributes["kernel_name"].value == matmul.NAME
            unread -= read
        elif read:
            assert each.name in ("stablehlo.while", "stablehlo.return", "func.call")
    assert not unread


@pytest.mark.parametrize("bucket", [0, case(-1, quick=False)])
@pytest.mark.parametrize("name", [case(name, quick=name == "gpt-oss-20b") for name in LARGE])
def test_large_models_lower_and_leave_their_experts_in_the_stack(monkeypatch, name, bucket):
    model, ranks = LARGE[name]
    plan = plan_for("tpu-v6e", model=model, tensor_parallel_size=ranks)
    _assert_only_the_kernel_reads_packed_stacks(*_lower(monkeypatch, plan, bucket))


@pytest.mark.parametrize("bucket", [0, case(-1, quick=False)])
@pytest.mark.parametrize("name", [case(name, quick=name == "qwen3.5-27b") for name in HYBRIDS])
def test_states_and_latents_lower_and_are_updated_in_place(monkeypatch, name, bucket):
    flags = {"tensor_parallel_size": 4, "max_model_len": 8192}
    plan = plan_for("tpu-v6e", {"num_hidden_layers": 6}, HYBRIDS[name], **flags)
    programs, lowered = _lower(monkeypatch, plan, bucket)
    text = lowered.as_text()
    assert attention.NAME in text
    assert (recurrence.NAME in text) == (name != "deepseek-v3")
    donated = re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text)
    assert len(donated) == len(jax.tree.leaves(programs.state))


@pytest.mark.parametrize(
    ("chip", "settings", "flags"),
    [case(*each, quick=False) for each in OTHER_EXPERTS],
)
def test_experts_lower_in_other_formats_and_for_other_chips(monkeypatch, chip, settings, flags):
    settings = settings | {"num_hidden_layers": 2}
    plan = plan_for(f"tpu-{chip}", settings, LARGE["qwen3-30b-a3b"][0], **flags)
    _assert_only_the_kernel_reads_packed_stacks(*_lower(monkeypatch, plan, -1))


@pytest.mark.parametrize("encoder", [case(False, quick=False), True])
@pytest.mark.parametrize("chip", [case(chip, quick=chip == "v6e") for chip in KINDS])
def test_adapters_drafts_and_encoders_lower(monkeypatch, chip, encoder):
    config = read_config(LLAMA_8B | {"num_hidden_layers": 2}, "model")
    config = with_slots(as_encoder(config) if encoder else config, 16, 16)
    options = EngineOptions("model", max_model_len=2048, tensor_parallel_size=2)
    plan = make_plan(options, config, CHIPS[f"tpu-{chip}"].device)
    plan = replace(plan, encodes=True, draft_tokens=0 if encoder else 4)
    programs, lowered = _lower(monkeypatch, plan, -1)
    text = lowered.as_text()
    assert attention.NAME in text
    donated = re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text)
    assert len(donated) == len(jax.tree.leaves(programs.state))
