"""What is refused when an adapter is loaded, and what is kept in memory."""

import asyncio
import codecs
import json
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from core.test_hub import NAME, hub  # noqa: F401
from lora.rig import EVERYTHING, make, pretrained
from models.matrix import MODELS
from safetensors.numpy import load_file, save_file
from support import edit_json
from weights.made import edit_tensors

from octavo.checkpoint.adapters import SETTINGS, TENSORS, Adapters, factors
from octavo.cli.main import main
from octavo.lora.request import LoRARequest
from octavo.planning.prepare import prepare
from octavo.server.core.adapters import ServedAdapters
from octavo.server.core.budget import Budget, Claim
from octavo.spec.errors import OctavoError, RequestError
from octavo.spec.options import EngineOptions

Q = "base_model.model.model.layers.0.self_attn.q_proj"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


def options_for(model, **flags):
    usual = {"enable_lora": True, "device": "cpu", "kv_cache_memory_bytes": "8M"}
    return EngineOptions(model=str(model), **usual | flags)


def shelf(model, **flags):
    options = options_for(model, **flags)
    return Adapters(options, *prepare(options))


def named(folder, number=1):
    return LoRARequest("tuned", number, str(folder))


def refusal(model, folder, **flags):
    with pytest.raises(RequestError) as caught:
        shelf(model, **flags).get(named(folder))
    message = str(caught.value)
    assert caught.value.param == "lora_request"
    assert "\n" not in message
    assert len(message) < 600
    return message


def edit_factors(folder, change):
    tensors = load_file(folder / TENSORS)
    change(tensors)
    save_file(tensors, folder / TENSORS)


def double(tensors):
    tensors[f"{Q}.lora_B.weight"] *= 2


@pytest.fixture(scope="module")
def model(random_model):
    return random_model()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    return make(model, tmp_path_factory.mktemp("adapter"), target_modules=EVERYTHING).folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "does not have DoRA. Merge"),
        ({"lora_bias": True}, "'lora_bias' is True"),
        ({"bias": "all"}, "retrains biases"),
        ({"modules_to_save": ["lm_head"]}, "'modules_to_save' is ['lm_head']"),
        ({"trainable_token_indices": [1, 2]}, "retrained tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeated layers"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "activated LoRA"),
        ({"init_lora_weights": "pissa"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "'olora', which changed the base"),
        ({"r": 17}, "rank 17, and --max-lora-rank is 16"),
        ({"rank_pattern": {"1.mlp.up_proj": 32}}, "layers.1.mlp.up_proj has the rank 32"),
        (
            {"target_modules": [], "target_parameters": ["embed_tokens.weight"]},
            "embed_tokens as a bare parameter",
        ),
    ],
    ids=str,
)
def test_what_peft_saves_and_octavo_lacks_is_refused_by_name(model, tmp_path, settings, words):
    assert words in refusal(model, make(model, tmp_path, **settings).folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": None}, "peft_type is missing"),
        ({"init_lora_weights": "loftq"}, "'loftq', which changed the base"),
        ({"use_next_years_trick": 0.5}, "trick' is 0.5, and Octavo does not have that setting. If"),
        ({"r": 4}, "has the rank 4 here, but not in its tensors"),
        ({"r": "5"}, "r must be a whole number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"use_rslora": "no"}, "use_rslora must be true or false"),
        ({"rank_pattern": {"q_proj": 0}}, "gives 'q_proj' the rank 0"),
        ({"alpha_pattern": {"q_proj": "2"}}, "alpha_pattern's 'q_proj' must be a number"),
        ({"alpha_pattern": {"(": 2}}, "no regular expression"),
        ({"alpha_pattern": {"(a{9999}){9999}": 2}}, "too many repeats"),
        ({"alpha_pattern": {r"(.|..|.)+\1\d\d": 2}}, "takes over 1 s"),
        ({"alpha_pattern": dict.fromkeys(map(str, range(5000)), 1)}, "more than 4096 patterns"),
        ({"revision": "x" * 2**20}, "over 1 MiB"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_bad_settings_are_refused(model, folder, changes, words):
    edit_json(folder / SETTINGS, **changes)
    assert words in refusal(model, folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t[f"{Q}.lora_A.weight"].put(3, np.nan), "q_proj hold NaN"),
        (lambda t: t[f"{Q}.lora_B.weight"].put(3, -np.inf), "q_proj hold NaN, infinity"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "q_proj has no lora_B"),
        (lambda t: t.update({f"{Q}.lora_A.weight": np.ones((5, 90), "i")}), "the type 'I32'"),
        (lambda t: t.update({f"{Q}.lora_A.weight": np.ones((), "f")}), "the shapes []"),
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": np.ones(132)}), "no factor of LoRA"),
        (lambda t: t.update({k[23:]: v for k, v in t.items() if Q in k}), "under two names"),
        (lambda t: t[TABLE].put(-1, 9), "embed_tokens.weight that is not that of"),
        (lambda t: t.clear(), "changes no module"),
    ],
)
def test_bad_tensors_are_refused(model, folder, change, words):
    edit_factors(folder, change)
    assert words in refusal(model, folder)


def test_factors_must_fit_float16_if_that_is_the_dtype(model, folder):
    edit_factors(folder, lambda tensors: tensors[f"{Q}.lora_B.weight"].put(3, 6e4))
    assert shelf(model, dtype="bfloat16").get(named(folder))
    assert "more than 65504" in refusal(model, folder, dtype="float16")


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        (TENSORS, lambda data: data[:-1], "truncated or damaged"),
        (TENSORS, lambda data: b"", "truncated or damaged"),
        (TENSORS, lambda data: data.replace(b"[5,90]", b"[6,90]", 1), "truncated or damaged"),
        (TENSORS, lambda data: b"version https://git-lfs.github.com/spec/v1", "damaged"),
        (SETTINGS, lambda data: data[:50], "not valid JSON"),
        (SETTINGS, lambda data: b"[" * 10**5, "cannot be read as JSON"),
    ],
)
def test_damaged_files_are_refused(model, folder, file, damage, words):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert words in refusal(model, folder)


def test_wrong_paths_and_pickles_are_refused(model, folder):
    assert "there is no folder" in refusal(model, folder / "absent")
    assert f"Pass the folder that holds {SETTINGS}" in refusal(model, folder / TENSORS)
    assert f"has no {SETTINGS}" in refusal(model, model)
    assert "a line of 1 to 4096" in refusal(model, "a\0b")
    (folder / TENSORS).rename(folder / "adapter_model.bin")
    assert "safe_serialization=True" in refusal(model, folder)
    assert "--enable-lora" in refusal(model, folder, enable_lora=False)
    with pytest.raises(RequestError, match="must be a LoRARequest"):
        shelf(model).get(str(folder))
    with pytest.raises(OctavoError, match=r"is an adapter\. Pass its base"):
        shelf(folder)


def test_the_header_alone_refuses_a_rank(model, folder, monkeypatch):
    monkeypatch.delattr(factors, "read_rows")
    assert "--max-lora-rank is 4" in refusal(model, folder, max_lora_rank=4)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("llama", {"hidden_size": 96}, "takes 150 inputs to 90 outputs"),
        ("llama", {"num_hidden_layers": 3}, "layers.2.mlp.down_proj, and no such module"),
        ("llama", {"num_hidden_layers": 1}, "it ends at layer 0"),
        ("phi3", MODELS["phi3"][1], "it was not made for"),
    ],
)
def test_the_adapter_of_another_shape_is_refused(
    model, random_model, tmp_path, kind, settings, words
):
    assert words in refusal(model, make(random_model(kind, **settings), tmp_path).folder)


def test_a_changed_vocabulary_is_refused(model, tmp_path):
    base = pretrained(model)
    base.resize_token_embeddings(215, mean_resizing=False)
    assert "[215, 90], not [211, 90]: the vocabulary" in refusal(model, make(base, tmp_path).folder)


def test_another_base_of_the_same_shape_is_refused_or_doubted(model, tmp_path, caplog):
    folder = make(model, tmp_path / "adapter").folder
    copy = shutil.copytree(model, tmp_path / "copy")
    edit_tensors(copy, lambda t: t.update({key: each.bfloat16() for key, each in t.items()}))
    with caplog.at_level(logging.WARNING):
        assert shelf(copy).get(named(folder))
        edit_tensors(copy, lambda t: t["model.layers.1.mlp.up_proj.weight"].mul_(1.02))
        assert "whose weights are not those of" in refusal(copy, folder)
        for name in (None, "/elsewhere/Copy-bnb-4bit"):
            edit_json(folder / SETTINGS, base_model_name_or_path=name)
            assert shelf(copy).get(named(folder))
        assert "was made for" not in caplog.text
        edit_json(folder / SETTINGS, base_model_name_or_path="/elsewhere/copy-instruct")
        assert shelf(copy).get(named(folder))
    assert "was made for '/elsewhere/copy-instruct'" in caplog.text


@pytest.mark.parametrize(
    ("name", "targets", "words"),
    [
        ("qwen3_moe", "all-linear", "no adapters for routed experts"),
        ("deepseek_v3", ["kv_b_proj"], "kv_b_proj, and Octavo has no adapters for that module"),
        ("gpt2", ["wpe"], "wpe, and Octavo has no adapters for that module"),
        ("gemma3", ["fc1"], "changes no module that"),
    ],
)
def test_modules_without_a_site_are_refused(random_model, tmp_path, name, targets, words):
    model = random_model(MODELS[name][0], **MODELS[name][1])
    assert words in refusal(model, make(model, tmp_path, target_modules=targets).folder)


def test_target_modules_choose_the_sites_that_the_plan_counts(model, tmp_path):
    def plan(**flags):
        return prepare(options_for(model, dtype="float32", device="reference", **flags))[1]

    few = {"lora_target_modules": ["qkv_proj", "1.mlp.down_proj"], "max_loras": 3}
    values = 16 * (2 * (3 * 90 + 220) + 150 + 90)
    assert plan(**few).weights_bytes - plan(enable_lora=False).weights_bytes == 3 * 4 * values
    kept = plan(**few, max_cpu_loras=8).runtime_bytes - plan(**few).runtime_bytes
    assert kept == 2 * (8 - 3) * 4 * values  # in both of a server's processes
    folder = make(model, tmp_path, target_modules=["v_proj", "o_proj"]).folder
    assert "leaves out. Add o_proj there" in refusal(model, folder, **few)
    with pytest.raises(OctavoError, match=r"'qproj', which is no module.*did you mean q_proj"):
        plan(lora_target_modules=["qproj"])
    with pytest.raises(OctavoError, match="--max-cpu-loras is 2, but a step may need 3"):
        plan(max_loras=3, max_cpu_loras=2)


def test_a_plan_keeps_all_of_a_servers_adapters_and_names_fewer_that_fit(model, capsys):
    def plan(*flags):
        status = main(["plan", str(model), "--enable-lora", "--max-lora-rank", "512", *flags])
        return status, "".join(capsys.readouterr())

    assert "the host keeps 3" in plan("--device", "cpu", "--lora-modules", "a=x", "b=y", "c=z")[1]
    wide = ["--hf-overrides", '{"intermediate_size": 100000}']
    for flags, fix in [
        (["--device", "cpu", "--max-cpu-loras", "4096"], r"--max-cpu-loras \d+"),
        (["--device", "t4", "--max-loras", "256"], r"--max-loras \d+"),
        (["--device", "t4", "--max-loras", "256"], r"--max-lora-rank \d+"),
    ]:
        status, text = plan(*wide, *flags)
        assert status == 2
        assert plan(*wide, *flags, *re.findall(fix, text)[0].split())[0] == 0


def test_the_digest_follows_what_decides_the_result_and_nothing_else(model, folder, saved):
    adapters, settings = shelf(model), json.loads((folder / SETTINGS).read_text())
    first = adapters.load(named(saved))
    text = json.dumps(settings | {"lora_dropout": 0.5, "peft_type": "lora"}, indent=1)
    (folder / SETTINGS).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert adapters.load(named(folder)) is first
    digests = {first.digest}
    for change in ({"lora_alpha": 8}, {"use_rslora": True}, {"alpha_pattern": {"lm_head": 1}}):
        (folder / SETTINGS).write_text(json.dumps(settings | change))
        digests.add(adapters.load(named(folder)).digest)
    edit_factors(folder, double)
    assert len(digests | {adapters.load(named(folder)).digest}) == 5


def test_changed_files_are_read_when_that_is_asked_for(model, folder):
    adapters, request = shelf(model), named(folder)
    first = adapters.get(request)
    edit_factors(folder, double)
    assert adapters.get(request) is first
    assert (second := adapters.get(request, follow=True)) != first
    edit_factors(folder, double)
    assert (third := adapters.get(replace(request, load_inplace=True))) != second
    shutil.rmtree(folder)
    with pytest.raises(RequestError, match="adapter 'tuned': there is no folder"):
        adapters.load(request)
    assert adapters.get(request, follow=True) is third
    adapters.drop(request)
    with pytest.raises(RequestError):
        adapters.get(request)


def test_the_longest_unused_is_evicted_unless_a_request_holds_it(model, folder):
    adapters, held = shelf(model, max_cpu_loras=2), {}
    for number in (0, 1, 2, 1, 3):
        edit_factors(folder, double)
        held[number] = adapters.get(named(folder, number))
    del held[2]
    shutil.rmtree(folder)
    digests = {number: held.pop(number).digest for number in (1, 3)}
    assert {number: adapters.get(named(folder, number)).digest for number in (1, 3)} == digests
    assert adapters.get(named(folder, 0)) is held[0]
    with pytest.raises(RequestError):
        adapters.get(named(folder, 2))


def test_a_server_keeps_what_is_in_use_and_charges_only_for_the_rest(model, folder, tmp_path):
    served, budget = ServedAdapters(shelf(model, max_cpu_loras=2), []), Budget(2**30)

    async def load(name):
        edit_factors(folder, double)
        await served.load(name, str(shutil.copytree(folder, tmp_path / name)), None)

    async def take(names):
        return [await served.take(name, Claim(budget)) for name in names]

    async def use():
        await load("a"), await load("b"), await take("a"), await load("c")
        shutil.rmtree(tmp_path / "a")  # so it must not have been the one to leave
        held = await take("ac")
        assert budget.used == 0
        held += await take("bacb")
        assert budget.used == 2 * sum(a.nbytes + b.nbytes for a, b in held[2].factors.values())

    asyncio.run(use())


def test_threads_read_each_adapter_once(model, folder, saved, monkeypatch):
    edit_factors(folder, double)
    adapters, requests, reads = shelf(model), [named(folder), named(saved)], []
    read = factors.read_adapter
    monkeypatch.setattr(factors, "read_adapter", lambda *args: reads.append(1) or read(*args))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(adapters.get, requests * 10))
    assert len(reads) == 2
    assert found == list(map(adapters.load, requests)) * 10


def test_a_base_whose_files_are_gone_is_named(model, saved, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    adapters = shelf(copy)
    adapters.load(named(saved))
    shutil.rmtree(copy)
    with pytest.raises(RequestError, match="which have changed"):
        adapters.load(named(saved))


def test_an_adapter_on_the_hub_follows_its_commits_and_outlives_the_hub(model, folder, hub):  # noqa: F811
    adapters, digests = shelf(model), set()
    for hub.commit in ("a" * 40, "b" * 40):
        edit_factors(folder, double)
        hub.hold(folder)
        digests.add((last := adapters.load(named(NAME))).digest)
        assert last == adapters.load(named(folder))
    assert len(digests) == 2
    hub.fail("unavailable")
    assert adapters.load(named(NAME)) == last
    hub.fail(None)
    hub.commit, hub.files = "c" * 40, {SETTINGS: hub.files[SETTINGS], "adapter_model.bin": b"."}
    assert "reads no pickles" in refusal(model, NAME)
    assert not any(path.endswith(".bin") for path in hub.asked)
