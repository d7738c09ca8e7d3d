"""`octavo calibrate`, and the file that it writes."""

import itertools
import json
import os

import numpy as np
import pytest
from accuracy.rig import (
    SMALL,
    VERSION_1,
    as_json,
    edited,
    octavo,
    refusal,
    save_ids,
    with_swinging_keys,
)
from hypothesis import given
from hypothesis import strategies as st
from support import GPT2, SMOL, load, random_tokens, score

from octavo import OctavoError
from octavo.accuracy.calibration import calibrate, cheapest
from octavo.accuracy.scoring import Baseline, Scorer, Scores, Subject
from octavo.spec.formats import CACHE_DTYPES, Encoding, KVFormat, LayerFormat
from octavo.spec.options import EngineOptions
from octavo.spec.profile import Profile, profile_text, read_profile

IDS = ["--skip-tokenizer-init", "--dtype", "float32"]


@pytest.fixture(scope="module")
def made(random_model, tmp_path_factory):
    """A model with hard keys in layers 1 and 3, and a profile with room for two wide sides."""
    folder = tmp_path_factory.mktemp("calibrated")
    model = with_swinging_keys(random_model(**SMALL), folder / "model", [1, 3], 130)
    text, path = save_ids(folder / "ids.jsonl", random_tokens(256)), folder / "profile.json"
    status, _, err = octavo("calibrate", model, *IDS, "--text", text, "--bits", 10.4, "-o", path)
    assert status == 0, err
    return model, path


def test_calibration_finds_the_layers_with_large_keys(made, tmp_path):
    model, path = made
    layers = json.loads(path.read_text())["layers"]
    assert [each["k"] for each in layers] == ["int8", "float16", "int8", "float16"]
    text = save_ids(tmp_path / "other.jsonl", random_tokens(200, seed=5))
    flags = ["--text", text, "--kv-cache-dtype", "int8", "--kv-cache-profile", path]
    _, plain, profile = as_json("eval", model, *IDS, *flags)["formats"]
    assert profile["kv_cache_dtype"] == str(path)
    assert profile["bits"] <= 10.4
    assert profile["kl"] < plain["kl"] / 2
    assert profile["recall_kl"] < plain["recall_kl"] / 2


def test_calibration_weighs_prose_and_recall_alike(made, random_model, monkeypatch):
    """Prose minds layer 0 most, and recall, whose KLs are far larger, layer 2. Both mind 1."""
    minded = {0: (5.1, 0), 1: (4.9, 490), 2: (0, 510), 3: (0, 0)}
    use, used = Scorer.use, []

    def compare(baseline, rows):
        layers = [i for i, each in enumerate(used[-1].layers) if Encoding.INT4 in each]
        prose, recall = sum(np.array(minded[i]) for i in layers)
        kl = np.array([prose] * 127 + [recall] * 24, float)
        return Scores(kl, kl, kl, kl)

    monkeypatch.setattr(Scorer, "use", lambda *call: used.append(call[1]) or use(*call))
    monkeypatch.setattr(Baseline, "compare", compare)
    text = str(made[1].with_name("ids.jsonl"))
    options = EngineOptions(model=str(random_model(**SMALL)), skip_tokenizer_init=True)
    found = calibrate(Subject(options, text, 128), 5.5)  # which has room for one layer in int8
    assert [str(each) for each in found.profile.format.layers] == ["int4", "int8", "int4", "int4"]
    assert found.kl == pytest.approx([5.1, 510])


def test_plan_and_llm_apply_a_profile(made, caplog):
    model, path = made
    name = "int8 except k=float16,v=int8 in layers 1,3"
    assert as_json("plan", model, "--kv-cache-profile", path)["kv_cache_dtype"] == name
    assert len(score(load(model, kv_cache_profile=path), [1, 2, 3])) == 2
    assert f"KV cache: {name}, " in caplog.text


def test_a_profile_follows_its_model_to_another_folder_and_type(made, tmp_path):
    def widen(tensors):
        tensors.update({name: each.astype(np.float64) for name, each in tensors.items()})

    model, path = made
    here, there = (load(m, kv_cache_profile=path) for m in (model, edited(model, tmp_path, widen)))
    assert list(score(here, [1, 2, 3])) == list(score(there, [1, 2, 3]))


def test_a_profile_for_another_model_is_refused_by_name(made, tmp_path):
    def tune(tensors):
        tensors.update({name: each * 1.1 for name, each in tensors.items() if ".0." in name})

    model, path = made
    twin = edited(model, tmp_path, tune)
    problem = f"made for '{model}', and {twin} is another model: the weights differ"
    with pytest.raises(OctavoError, match=problem):
        load(twin, kv_cache_profile=path)
    text = path.with_name("ids.jsonl")
    assert problem in refusal("eval", twin, "--text", text, "--kv-cache-profile", path)
    assert f"made for '{SMOL}'" in refusal("plan", GPT2, "--kv-cache-profile", VERSION_1)


@pytest.mark.parametrize("flag", [("kv_cache_dtype", "int8"), ("kv_cache_dtype_skip_layers", [0])])
def test_a_profile_goes_with_no_other_choice_of_format(flag):
    with pytest.raises(OctavoError, match=f"does not go with --{flag[0].replace('_', '-')}\\."):
        load("unused", kv_cache_profile=VERSION_1, **dict([flag]))


def test_a_file_of_version_1_still_works(tmp_path):
    stored = json.loads(VERSION_1.read_text())["layers"]
    saved = tmp_path / "profile.json"
    saved.write_text(VERSION_1.read_text().replace("int8", "INT8"), "utf-8-sig", newline="\r\n")
    llm = load(SMOL, kv_cache_profile=saved, skip_tokenizer_init=True)
    found = llm._offline.engine.backend.cache_report().format.layers
    assert [(k.value, v.value) for k, v in found] == [(each["k"], each["v"]) for each in stored]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"version": 1', '"version": 2', "has version 2, and this Octavo reads version 1"),
        ('"version": 1', '"version": true', "'version' cannot be True"),
        ('"version": 1,', "", "with a version"),
        ('"version": 1,', '"version": 1, "version": 1,', "sets 'version' twice"),
        ('"weights"', '"wieghts"', "unknown key 'wieghts'"),
        ('"layers": 30', '"layers": 31', "lists 30 layers, and its shape has 31"),
        ('"layers": 30', '"layers": [30]', "only whole numbers"),
        ('"layer": 7,', '"layer": 8,', "layer 7 is missing"),
        ('"layer": 7, "k"', '"layer": 7, "key"', "layer 7 must be like"),
        ('"layer": 7, "k": "', '"layer": 7, "k": "u', "layer 7 cannot be 'uint.*did you mean int"),
        ("  ]\n}", "", "not valid JSON"),
    ],
)
def test_bad_content_is_refused(tmp_path, old, new, problem):
    (tmp_path / "p.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(OctavoError, match=f"p.json: .*{problem}"):
        read_profile(tmp_path / "p.json")


_ENCODINGS = st.sampled_from(CACHE_DTYPES).map(Encoding)


@given(st.text(), st.lists(st.builds(LayerFormat, _ENCODINGS, _ENCODINGS), min_size=1))
def test_a_profile_reads_back(tmp_path_factory, name, layers):
    profile = Profile(name, (("layers", len(layers)),), None, KVFormat(tuple(layers)))
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    path.write_text(profile_text(profile, {"bits": 1}))
    assert read_profile(path) == profile


def test_a_write_that_fails_leaves_the_old_file(made, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "profile.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    flags = ["--text", made[1].with_name("ids.jsonl"), "--max-tokens", 8, "--bits", 6, "-o", path]
    assert "No space left" in refusal("calibrate", made[0], *IDS, *flags)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_private_file_stays_private_when_it_is_replaced(made, tmp_path):
    path = tmp_path / "profile.json"
    path.touch(0o600)
    flags = ["--text", made[1].with_name("ids.jsonl"), "--max-tokens", 8, "--bits", 6, "-o", path]
    assert octavo("calibrate", made[0], *IDS, *flags)[0] == 0
    assert read_profile(path).format.layers
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_text_without_far_tokens_gets_a_warning(made, tmp_path, caplog):
    flags = ["--text", made[1].with_name("ids.jsonl"), "--bits", 6, "-o", tmp_path / "p.json"]
    status, out, _ = octavo("calibrate", made[0], *IDS, *flags, "--max-tokens", 20)
    assert (status, "recall" in out) == (0, False)
    assert "too short to show what int4 costs" in caplog.text


def test_what_cannot_be_calibrated_is_refused(made, tmp_path):
    command = ["calibrate", made[0], *IDS, "--text", made[1].with_name("ids.jsonl")]
    assert "pass --bits" in refusal(*command)
    assert "Pass 4.5 or more" in refusal(*command, "--bits", 4)
    assert "must be a number" in refusal(*command, "--bits", "nan")
    assert "leave --kv-cache-dtype out" in refusal(*command, "--bits", 6, "--kv-cache-dtype", "fp8")
    assert "can be written" in refusal(*command, "--bits", 6, "--output", tmp_path)


@given(st.data())
def test_no_choice_within_the_budget_costs_less(data):
    sizes = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    row = st.lists(st.integers(0, 99), min_size=len(sizes), max_size=len(sizes))
    costs = data.draw(st.lists(row, min_size=1, max_size=5))
    budget = len(costs) * min(sizes) + data.draw(st.integers(0, 40))
    fitting = {
        picks: sum(row[pick] for row, pick in zip(costs, picks, strict=True))
        for picks in itertools.product(range(len(sizes)), repeat=len(costs))
        if sum(sizes[pick] for pick in picks) <= budget
    }
    assert fitting[tuple(cheapest(costs, [sizes] * len(costs), budget))] == min(fitting.values())
