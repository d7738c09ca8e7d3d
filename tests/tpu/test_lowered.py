"""Llama-3.1-8B's step as JAX hands it to a TPU's compiler. That needs no libtpu."""

import re

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from tpu.rig import case, plan_for

from octavo.backends.tpu import cache
from octavo.backends.tpu.step import Programs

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


@pytest.mark.parametrize(
    ("chip", "name", "ranks"),
    [
        case("v6e", "fp8", 1, quick=True),
        *[case(chip, "k=int8,v=int4", 2, quick=False) for chip in KINDS],
    ],
)
def test_a_long_step_updates_pages_and_scatters_only_its_decodes(monkeypatch, chip, name, ranks):
    flags = {"kv_cache_dtype": name, "max_model_len": 8192, "tensor_parallel_size": ranks}
    plan = plan_for(f"tpu-{chip}", max_num_batched_tokens=2048, max_num_seqs=256, **flags)
    programs, lower = Programs(plan, jax.devices()[:ranks]), jax.stages.Traced.lower
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda x: lower(x, lowering_platforms=("tpu",)))
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda lowered, options: lowered)
    device = AbstractDevice(KINDS[chip], 1, "tpu")
    with use_abstract_mesh(
        AbstractMesh((ranks,), programs.mesh.axis_names, abstract_device=device)
    ):
        lowered = programs.step(programs.buckets[-1])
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
    # Keys and values of one format share a scatter. An update is one page.
    assert updates == {("scatter", 512 if name == "fp8" else 256), ("dynamic_update_slice", 1)}
