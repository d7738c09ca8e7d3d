import http.server
import os
import shutil
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import edit_json, greedy, load, random_tokens, run_octavo, score

from octavo import OctavoError

TOKENS = random_tokens(20)


@pytest.fixture
def model(random_model, tmp_path):
    return shutil.copytree(random_model(), tmp_path / "model")


def edit_tensors(model, change):
    save_file(change(load_file(model / "model.safetensors")), model / "model.safetensors")


def test_shards_load_like_one_file_and_a_missing_one_is_named(random_model, tmp_path):
    sharded = shutil.copytree(random_model(shard_size="100KB"), tmp_path / "sharded")
    assert score(load(sharded), TOKENS).tolist() == score(load(random_model()), TOKENS).tolist()
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(OctavoError, match=f"{shard.name}.*Download"):
        load(sharded)


def test_a_truncated_file_is_named(model):
    os.truncate(model / "model.safetensors", 50_000)
    with pytest.raises(OctavoError, match=r"model\.safetensors is truncated.*Download"):
        load(model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"intermediate_size": 151}, r"gate_proj.weight has the shape \[150, 90\].*\[151, 90\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*LlamaForCausalLM"),
        ({"hidden_size": "90"}, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 4}, "6 heads do not fit 4"),
        ({"rope_scaling": {"type": "longrope"}}, "short_factor is missing"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_config_that_does_not_fit_is_named(model, config, message):
    edit_json(model / "config.json", **config)
    with pytest.raises(OctavoError, match=message):
        load(model)


def test_no_code_and_no_pickle_from_a_checkpoint_is_run(model):
    (model / "custom.py").write_text(f"open({str(model / 'ran')!r}, 'w')")
    edit_json(model / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Fast"]})
    load(model, trust_remote_code=True)
    assert not (model / "ran").exists()
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(OctavoError, match=r"no model\.safetensors"):
        load(model)


def test_dummy_weights_need_only_the_config(model):
    for file in model.iterdir():
        if file.name != "config.json":
            file.unlink()
    with pytest.raises(OctavoError, match="--skip-tokenizer-init"):
        load(model, load_format="dummy")
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "float32"}
    scores = score(load(model, **flags), TOKENS)
    assert len(set(scores)) > 10
    np.testing.assert_allclose(
        scores, score(load(model, device="reference", **flags), TOKENS), 1e-4
    )


def test_files_saved_on_windows_and_a_home_path_work(model, random_model, monkeypatch):
    for file in model.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(model.parent))
    ours, clean = (load(m).generate("token_1", greedy())[0] for m in ("~/model/", random_model()))
    assert ours == clean


def test_a_broken_row_of_weights_fails_only_the_requests_that_meet_it(model, random_model):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][7] = np.nan
        return tensors

    edit_tensors(model, poison)
    broken, fine = load(model).generate([[1, 7], [1, 2]], greedy(3))
    assert (broken.outputs[0].finish_reason, broken.outputs[0].token_ids) == ("error", [])
    assert fine.outputs == load(random_model()).generate([1, 2], greedy(3))[0].outputs


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD  # noqa: N815


@pytest.mark.parametrize(
    ("name", "fix"),
    [("a/gated", "Accept its terms"), ("a/mispelt", "spelling"), ("a/unreachable", "network")],
)
def test_trouble_with_the_hub_gets_one_line(tmp_path, name, fix):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        settings["HF_HUB_OFFLINE"] = str(int(fix == "network"))
        result = run_octavo("generate", name, "hi", env=os.environ | settings)
        hub.shutdown()
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert name in line
    assert fix in line
