"""Draft models, and MTP heads, against Transformers."""

import re
import shutil

import pytest
import torch
import transformers
from lora.rig import make
from models.matrix import MODELS
from safetensors.torch import load_file, save_file
from speculation.rig import bits, engine_of, unthrottle
from support import GPT2, SMOL, edit_json, greedy, load, random_tokens
from tpu.conftest import _own_compilation_cache  # noqa: F401

from octavo import OctavoError, SamplingParams
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

slow = pytest.mark.exhaustive
SMALL = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 3, "block_size": 16}
SMALL |= {"kv_cache_memory_bytes": "4M", "dtype": "float32"}
CHIPS = [{"device": each, "interpret": True} for each in ("h100", "tpu-v6e")]


def made(random_model, name):
    model_type, settings = MODELS[name]
    return random_model(model_type, **settings)


def drafting(model, config, **flags):
    """Its drafts are the model's alone."""
    llm = load(model, speculative_config=config, **SMALL | flags)
    del unthrottle(engine_of(llm)).speculator.drafters[0]
    return llm


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gemma3_text", {}),
        ("qwen3_5_text", {}),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=slow),
        *(pytest.param(name, each, marks=slow) for each in CHIPS for name in ("llama", "lfm2")),
    ],
    ids=str,
)
def test_a_model_that_drafts_for_itself_is_always_right(random_model, name, flags):
    """So it draws with the target's random numbers and penalties, from a sound cache."""
    model, count = made(random_model, name), 14 if "device" in flags else 60
    prompts = [random_tokens(40), random_tokens(37), random_tokens(5, 1)]
    params = SamplingParams(seed=3, top_k=50, max_tokens=count, frequency_penalty=0.5, logprobs=0)
    with load(model, speculative_config="none", **SMALL | flags) as plain:
        wanted = plain.generate(prompts, params)
    with drafting(model, {"model": str(model), "num_speculative_tokens": 4}, **flags) as llm:
        got, counts = llm.generate(prompts, params), engine_of(llm).acceptance
    assert [each[1] for each in bits(got)] == [each[1] for each in bits(wanted)]
    assert "device" in flags or bits(got) == bits(wanted)
    assert counts.accepted_tokens == counts.draft_tokens > count


@pytest.mark.parametrize("vocab_size", [200, 211, 230])
def test_another_model_changes_no_bit(random_model, tmp_path, vocab_size):
    """It is recurrent, quantized and shorter, and may be padded otherwise."""
    model, (kind, settings) = random_model(), MODELS["lfm2"]
    other = random_model(kind, **settings, vocab_size=vocab_size, max_position_embeddings=50)
    shutil.copytree(other, tmp_path, dirs_exist_ok=True)
    shutil.copy(model / "tokenizer.json", tmp_path)
    params = SamplingParams(temperature=9, seed=1, n=4, max_tokens=50, logit_bias={210: 9})
    with load(model, speculative_config="none", **SMALL) as plain:
        wanted = plain.generate([210, 3, 4], params)
    with drafting(model, {"model": str(tmp_path), "quantization": "int8"}) as llm:
        assert bits(llm.generate([210, 3, 4], params)) == bits(wanted)
        assert engine_of(llm).acceptance.draft_tokens > 50


def test_the_plan_counts_a_draft_model():
    def planned(config):
        options = EngineOptions(SMOL, device="h100", interpret=True, speculative_config=config)
        return prepare(options)[1]

    alone, both = planned(None), planned({"model": SMOL, "quantization": "int8"})
    assert (alone.speculation, both.speculation.method) == (None, "draft_model")
    assert 0.45 < both.draft.weights_bytes / alone.weights_bytes < 0.6
    assert both.peak_bytes - alone.peak_bytes > both.draft.weights_bytes + both.draft.cache_bytes


@pytest.mark.parametrize(
    ("config", "words"),
    [({"model": GPT2}, "another tokenizer"), ({"method": "mtp"}, "no MTP head")],
)
def test_what_cannot_draft_is_refused_at_start(config, words):
    with pytest.raises(OctavoError, match=words):
        prepare(EngineOptions(SMOL, speculative_config=config))


@pytest.mark.parametrize(
    ("name", "changes", "tokenizer", "words"),
    [
        ("EAGLE-Llama", {"num_hidden_layers": 1}, None, "method 'eagle', which"),
        ("head", {"architectures": ["LlamaForCausalLMEagle3"]}, None, "method 'eagle3', which"),
        ("bert", {"architectures": ["BertModel"], "model_type": "bert"}, None, "cannot generate"),
        ("bare", {"vocab_size": 100}, None, "another tokenizer"),
        ("torn", {}, '{"model": {"vocab": {}}, "added_tokens": [1]}', "another tokenizer"),
    ],
)
def test_folders_that_cannot_draft_are_refused(
    random_model, tmp_path, name, changes, tokenizer, words
):
    (folder := tmp_path / name).mkdir()
    shutil.copy(random_model() / "config.json", folder)
    edit_json(folder / "config.json", **changes)
    if tokenizer:
        (folder / "tokenizer.json").write_text(tokenizer)
    with pytest.raises(OctavoError, match=words):
        prepare(EngineOptions(random_model(), spec_model=str(folder)))


_QWEN = "mtp.pre_fc_norm_embedding mtp.pre_fc_norm_hidden mtp.fc mtp.norm mtp.layers.0"
_DEEPSEEK = "@.enorm @.hnorm @.eh_proj @.shared_head.norm @".replace("@", "model.layers.2")
_NEMOTRON = "@0.enorm @0.hnorm @0.eh_proj @1.final_layernorm @0 @1".replace("@", "mtp.layers.")
_LAST_ATTENDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
# Where publishers store a head's two norms, matrix, last norm and layers; and a model that ends so.
HEADS = {
    "deepseek_v3": (_DEEPSEEK, {}),
    "glm4_moe": (_DEEPSEEK, {}),
    "nemotron_h": (_NEMOTRON, {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"}),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], (_QWEN, _LAST_ATTENDS)),
}


class Headed:
    """A model with a random head, and a twin whose last layers and norm are that head's."""

    def __init__(self, random_model, name, folder):
        (model_type, settings), (names, more) = MODELS[name], HEADS[name]
        model = random_model(model_type, **settings | more)
        *self._front, norm = (f"{each}.weight" for each in names.split()[:4])
        self._layers, self._offset = names.split()[4:], "qwen" in name
        self.folder, self._twin = (shutil.copytree(model, folder / each) for each in "ab")
        tensors, twin = (load_file(model / "model.safetensors") for _ in "ab")
        first = (settings | more).get("num_hidden_layers", 2) - len(self._layers)
        places = {f"layers.{first + at}.": f"{own}." for at, own in enumerate(self._layers)}
        torch.manual_seed(1)
        for key, tensor in twin.items():
            names = [own + key.partition(old)[2] for old, own in places.items() if old in key]
            for each in [norm] if re.search(r"(model|bone)\.norm(_f)?\.weight", key) else names:
                tensors[each] = tensor.add_(0.05 * torch.randn_like(tensor)).clone()
        for each, shape in zip(self._front, [(90,), (90,), (90, 180)], strict=True):
            tensors[each] = 0.1 * torch.randn(shape) + (len(shape) == 1 and not self._offset)
        self._tensors = tensors
        for own, where in (tensors, self.folder), (twin, self._twin):
            save_file(own, where / "model.safetensors", {"format": "pt"})
        edit_json(self.folder / "config.json", num_nextn_predict_layers=1, mtp_num_hidden_layers=1)

    @torch.no_grad()
    def guesses(self, tokens):
        """The head's first, after each of the tokens but the first, by Transformers' layers."""
        read = transformers.AutoModelForCausalLM.from_pretrained
        model, twin = (read(x, experts_implementation="eager") for x in (self.folder, self._twin))
        ids, (*norms, matrix) = torch.tensor([tokens]), map(self._tensors.get, self._front)
        both = model.get_input_embeddings()(ids[:, 1:]), model.base_model(ids[:, :-1])[0]
        normed = [
            torch.rms_norm(x, [90], weight + self._offset, 1e-6)
            for x, weight in zip(both, norms, strict=True)
        ]
        layer = twin.base_model.layers[-len(self._layers)]
        layer.register_forward_pre_hook(lambda _, old: (torch.cat(normed, -1) @ matrix.T, *old[1:]))
        return twin(ids[:, 1:]).logits[0].argmax(-1).tolist()


def test_an_mtp_head_changes_no_bit_beside_adapters_and_preemption(random_model, tmp_path):
    folder = Headed(random_model, "qwen3_5_text", tmp_path).folder
    adapter = make(folder, tmp_path / "lora").request
    prompts = [random_tokens(40), random_tokens(50), random_tokens(5, 1)]
    params = SamplingParams(seed=1, n=2, max_tokens=60, repetition_penalty=1.2, logprobs=0)
    flags, adapters = {"enable_lora": True, "num_gpu_blocks_override": 11}, [adapter, None, adapter]
    with load(folder, speculative_config="none", **SMALL | flags) as plain:
        wanted = plain.generate(prompts, params, lora_request=adapters)
    with drafting(folder, {"method": "mtp"}, **flags) as llm:
        assert bits(llm.generate(prompts, params, lora_request=adapters)) == bits(wanted)
        assert engine_of(llm).acceptance.drafts > 100
        assert engine_of(llm).scheduler.preemptions


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek_v3", {}),
        ("qwen3_5_text", {}),
        *(pytest.param(each, {}, marks=slow) for each in ("glm4_moe", "qwen3_next", "nemotron_h")),
        pytest.param("qwen3_5_moe_text", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("deepseek_v3", {"pipeline_parallel_size": 2}, marks=slow),
        *(pytest.param("glm4_moe", each, marks=slow) for each in CHIPS),
    ],
    ids=str,
)
def test_an_mtp_head_guesses_as_in_transformers(random_model, tmp_path, caplog, name, flags):
    model, prompt = Headed(random_model, name, tmp_path), random_tokens(40)
    folder = model.folder
    with load(folder, speculative_config="none", **SMALL | flags) as plain:
        wanted = plain.generate(prompt, greedy(12, logprobs=0))
    with drafting(folder, {"method": "mtp"}, **flags) as llm:
        drafters, guesses = engine_of(llm).speculator.drafters, {}
        propose = drafters[0].propose

        def watched(drafts):
            propose(drafts)
            guesses.update({each.position: each.tokens[0] for each in drafts})

        drafters[0].propose = watched
        got = llm.generate(prompt, greedy(12, logprobs=0))
    assert "device" in flags or bits(got) == bits(wanted)
    assert "no use" not in caplog.text
    oracle = model.guesses(prompt + list(got[0].outputs[0].token_ids))
    assert len(guesses) > 5
    assert guesses == {position: oracle[position - 2] for position in guesses}
