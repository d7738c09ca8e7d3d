"""Compiles for the GPUs of the device table, none of which need be here."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from gpu import rig

from octavo.backends.gpu import absent
from octavo.backends.gpu.packing import Bucket
from octavo.backends.gpu.weights import Matrix
from octavo.spec.formats import Encoding
from octavo.spec.weights import Part, Weight, WeightFormat

SCRIPT = Path(__file__).with_name("compile_cases.py")
exhaustive = pytest.mark.exhaustive


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    paths = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=paths)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def check(kernels, last="sample"):
    assert {"lookup", "norm", "write", "attention", "merge", "gate", last} <= {
        each["name"].split()[0] for each in kernels
    }
    assert all(each["on_chip_bytes"] <= each["on_chip_limit_bytes"] for each in kernels), kernels
    assert all(each["registers"] > 0 for each in kernels)
    assert not [each for each in kernels if each["notes"]]


def compile_kernels(chip, cases):
    if chip == "mi50" and triton.__version__.startswith(("3.6", "3.7", "3.8")):
        pytest.skip("needs Triton 3.9")
    results = [json.loads(line) for line in run(SCRIPT, chip, *cases).splitlines()]
    assert [each["case"] for each in results] == cases
    return results


def compile_and_check(chip, cases):
    """With `-rP`, pytest shows the spills."""
    for each in compile_kernels(chip, cases):
        check(each["kernels"])
        if spills := {k["name"]: k["spilled_bytes"] for k in each["kernels"] if k["spilled_bytes"]}:
            print(chip, each["case"], "spills", spills)


def test_plan_compiles_fp8_for_a_gpu_that_has_none(tmp_path):
    heads = {"num_attention_heads": 8, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(rig.config(**heads)))
    flags = ["--device", "w7900", "--kv-cache-dtype", "fp8", "-tp", 2, "--compile", "--json"]
    kernels = json.loads(run("-m", "octavo", "plan", tmp_path, *flags))["compiled"]
    check(kernels)
    assert {each["on_chip_limit_bytes"] for each in kernels} == {64 * 1024}


@exhaustive
@pytest.mark.parametrize("family", ["gemma2", "glm4"])
@pytest.mark.parametrize("chip", ["t4", "h100", "mi300x"])
def test_cache_groups_capped_scores_and_partial_rope_compile(tmp_path, chip, family):
    raw = rig.config(family, head_dim=64, num_hidden_layers=2)
    (tmp_path / "config.json").write_text(json.dumps(raw | {"sliding_window": 100}))
    flags = ["--device", chip, "--kv-cache-dtype", "int8", "--compile", "--json"]
    check(json.loads(run("-m", "octavo", "plan", tmp_path, *flags))["compiled"])


def test_an_h100_with_integers():
    compile_and_check("h100", ["k=int8,v=int4:64"])


def test_no_quantized_matmul_is_serialized_on_an_h100():
    plan = rig.plan_for(rig.config(), absent=True, dtype="bfloat16")
    runtime = absent.Absent(plan.device)
    by_row = WeightFormat(Encoding.E4M3, 1024, Encoding.FLOAT32)
    with runtime.active():
        for format in (by_row, WeightFormat(Encoding.INT4, 32, Encoding.BFLOAT16)):
            weight = Weight("w", (Part("w", 1024),), 1024, format=format)
            Matrix(runtime, plan, weight, 1024).times(runtime.empty(64, 1024, dtype=torch.bfloat16))
    assert all("wgmma" in each.asm["ptx"] for each in runtime.kernels)
    assert [absent._notes(each) for each in runtime.kernels] == [(), ()]


@exhaustive
@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("chip", rig.GPUS)
def test_every_format(chip, size):
    compile_and_check(chip, [f"{format}:{size}" for format in [*rig.FORMATS, "fp8"]])


@exhaustive
@pytest.mark.parametrize("chip", rig.GPUS)
def test_quantized_weights_and_awkward_heads(chip):
    compile_and_check(chip, ["int4:80:auto:int4", "fp8:22:float16:fp8", "int8:100:float32:int8"])


@exhaustive
@pytest.mark.parametrize("quantization", ["none", "int4", "fp8"])
@pytest.mark.parametrize("chip", rig.GPUS)
def test_experts_and_sinks(tmp_path, chip, quantization):
    raw = rig.config("gpt_oss", hidden_size=1024, intermediate_size=512, head_dim=64)
    (tmp_path / "config.json").write_text(json.dumps(raw | {"num_local_experts": 16}))
    flags = ["--device", chip, "-q", quantization, "--compile", "--json"]
    kernels = json.loads(run("-m", "octavo", "plan", tmp_path, *flags))["compiled"]
    check(kernels)
    assert {"route", "grouped_matmul", "combine"} <= {each["name"].split()[0] for each in kernels}


class Unlaunched(absent.Absent):
    """With real memory, so that Triton sees real addresses."""

    device = torch.device("cpu")


@pytest.mark.parametrize("chip", ["h100", "w7900"])
def test_no_step_needs_a_kernel_that_was_not_compiled_at_the_start(chip, monkeypatch):
    asked = []
    monkeypatch.setattr(
        triton.JITFunction, "_do_compile", lambda kernel, key, *_: asked.append((kernel.fn, key))
    )
    flags = {"dtype": "bfloat16", "kv_cache_dtype": "int8", "quantization": "int4"}
    flags |= {"max_num_seqs": 67, "num_gpu_blocks_override": 999, "enforce_eager": True}
    plan = rig.plan_for(rig.config(vocab_size=208), chip, absent=True, **flags)
    absent.dummy_run(plan, absent.Absent(plan.device))
    at_the_start = set(asked)

    monkeypatch.setattr("octavo.backends.gpu.dummy_runs.overlap_agrees", lambda *_: True)
    runtime, generator = Unlaunched(plan.device), random.Random(0)
    backend = rig.start(plan, runtime=runtime)
    asked.clear()
    for _ in range(25):
        lengths = generator.choices([1, 1, 2, 16, 17, 40], k=generator.choice([1, 2, 5, 12]))
        [batch] = rig.conversation(plan, lengths)
        batch.logits_requests = batch.logits_requests[: generator.choice([0, 1, 16, 30, 999])]
        backend.submit(batch)
    with runtime.active():
        [batch] = rig.conversation(plan, (1, 1, 1))
        backend.model.forward(
            backend._packer.pack(batch, Bucket(8, 0)).upload(runtime), None, seen=[]
        )
    assert asked
    assert set(asked) <= at_the_start


@pytest.mark.parametrize("chip", rig.GPUS)
def test_every_format_gets_tiles_for_heads_of_512(chip):
    for format in rig.FORMATS:
        plan = rig.plan_for(rig.config(head_dim=512), chip, absent=True, kv_cache_dtype=format)
        assert plan.tiles.queries > 0
