"""Any options and any config on any device give a sound plan or a clear refusal."""

import json
import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import OctavoError, models
from octavo.cli.parser import Parser
from octavo.planning import report
from octavo.planning.inputs import Inputs
from octavo.planning.planner import make_plan
from octavo.planning.summary import summarize
from octavo.spec.devices import CHIPS, Device
from octavo.spec.formats import CACHE_DTYPES
from octavo.spec.options import EngineOptions


def sizes(most_bits, least_bits=0):
    """Every order of magnitude is as likely as any other."""
    return st.integers(least_bits, most_bits - 1).flatmap(lambda n: st.integers(2**n, 2 ** (n + 1)))


DEVICES = st.sampled_from([chip.device for chip in CHIPS.values()]) | st.builds(
    Device,
    name=st.just("cpu"),
    backend=st.sampled_from(["cpu", "reference"]),
    memory_bytes=sizes(41, 27),
    threads=sizes(8),
    free_bytes=st.none() | st.just(0) | sizes(41, 30),
)
FLAGS = {
    "dtype": st.sampled_from(["half", "bfloat16", "float32"]),
    "kv_cache_dtype": st.sampled_from(["fp8", *CACHE_DTYPES]),
    "max_model_len": st.just("auto") | sizes(17),
    "gpu_memory_utilization": st.floats(0, 1),
    "kv_cache_memory_bytes": sizes(60) | sizes(36, 24),
    "num_gpu_blocks_override": sizes(31),
    "block_size": st.sampled_from([1, 16, 48, 256, 4096]),
    "enable_chunked_prefill": st.just(False),
    "max_num_batched_tokens": sizes(24),
    "max_num_seqs": sizes(16),
    "max_logprobs": st.just(-1) | sizes(31),
    "tensor_parallel_size": st.sampled_from([2, 3, 4, 8, 16]),
    "pipeline_parallel_size": sizes(5),
    "quantization": st.sampled_from(["fp8", "gptq"]),
    "skip_tokenizer_init": st.just(True),
}
SOME_FLAGS = st.sets(st.sampled_from(list(FLAGS)), max_size=7).flatmap(
    lambda names: st.fixed_dictionaries({name: FLAGS[name] for name in sorted(names)})
)
NAMES = st.sampled_from(["8b", "1b", "72b-gptq", "135m", "gpt2", "tiny"])


def check(plan, inputs):
    device = plan.device
    room = device.memory_bytes if device.free_bytes is None else device.free_bytes
    sharers = plan.ranks if device.is_host else 1
    assert plan.peak_bytes * sharers <= min(room, device.memory_bytes)
    assert 1 <= plan.max_model_len <= min(plan.cache_tokens, plan.config.max_length)
    assert plan.chunked_prefill or plan.max_num_batched_tokens >= plan.max_model_len
    assert inputs.options.max_model_len in (None, -1, plan.max_model_len)
    assert inputs.options.num_gpu_blocks_override in (None, plan.blocks / len(plan.groups))
    assert pickle.loads(pickle.dumps(plan)) == plan == make_plan(*inputs)
    summary = json.loads(json.dumps(summarize(inputs, plan), allow_nan=False))
    assert str(plan.kv_format) in report.render(plan, summary)


@settings(max_examples=150)
@given(name=NAMES, flags=SOME_FLAGS, device=DEVICES)
def test_any_options_give_a_plan_or_fixes_that_do(shapes, name, flags, device):
    config = models.read_config(shapes[name], name)
    try:
        inputs = Inputs(EngineOptions(model=name, **flags), config, device)
        check(make_plan(*inputs), inputs)
        return
    except OctavoError as error:
        lines = str(error).splitlines()
    assert 1 <= len(lines) <= 10
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    for fix in (line.split() for line in lines if line.startswith("  -")):
        [options] = Parser("plan", "", EngineOptions).read([name, *words, *fix])
        plan = make_plan(options, config, device)
        assert device.backend != "cpu" or plan.ranks == 1


ODD_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-2, 300) | sizes(1100) | st.text("a(.:"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("weights"), inner),
    max_leaves=3,
)
KEYS = "hidden_size intermediate_size vocab_size head_dim num_attention_heads num_key_value_heads"
KEYS += " max_position_embeddings rope_theta rope_scaling architectures dtype n_embd n_positions"
QUANTIZATION_KEYS = "bits group_size desc_act lm_head ignore weight_block_size config_groups"


@settings(max_examples=300)
@given(
    name=NAMES,
    changes=st.dictionaries(st.sampled_from(KEYS.split()), ODD_VALUES, max_size=2),
    method=st.sampled_from([None, "gptq", "awq", "fp8", "compressed-tensors"]),
    scheme=st.dictionaries(st.sampled_from(QUANTIZATION_KEYS.split()), ODD_VALUES, max_size=2),
    device=DEVICES,
)
def test_any_config_gives_a_plan_or_a_refusal(shapes, name, changes, method, scheme, device):
    stored = {"quantization_config": method and scheme | {"quant_method": method}}
    try:
        config = models.read_config(shapes[name] | changes | stored, name)
        inputs = Inputs(EngineOptions(model=name), config, device)
        check(make_plan(*inputs), inputs)
        return
    except OctavoError as error:
        refusal = str(error)
    assert name in refusal or "--device reference" in refusal
