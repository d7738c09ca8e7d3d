"""A mixture as it is published: large, and with copies for other programs beside it."""

import json
import subprocess
import sys

import pytest
from core.test_hub import NAME, hub  # noqa: F401
from safetensors.torch import load_file, save_file
from weights.made import FIXTURES, assert_as_the_tool
from weights.test_at_load import LOADING

from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

GPT_OSS = FIXTURES / "mxfp4-gpt-oss"


def test_the_copies_in_gpt_osss_folders_are_not_downloaded(hub, caplog):  # noqa: F811
    hub.hold(GPT_OSS)
    hub.files[shard := "model-00000-of-00000.safetensors"] = hub.files.pop("model.safetensors")
    places = dict.fromkeys(load_file(GPT_OSS / "model.safetensors"), shard)
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    copies = ("original/model.safetensors", "original/config.json", "metal/model.bin")
    hub.files |= dict.fromkeys(copies, b"{}")
    assert_as_the_tool(GPT_OSS.name, NAME)
    assert not [path for path in hub.asked if path.endswith(copies)]
    assert "WARNING" not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "method"), [("mxfp4-gpt-oss", "mxfp4"), ("modelopt-nvfp4-gpt-oss", "modelopt")]
)
def test_loading_packed_experts_takes_the_planned_memory_and_little_more(tmp_path, name, method):
    tensors = load_file(FIXTURES / name / "model.safetensors")
    experts, wider = 8, 400  # times the fixture's: 450 MiB in 16 bits
    for key, array in tensors.items():
        repeats = [experts if array.shape[:1] == (4,) and ".mlp." in key else 1, 1, 1, 1]
        if "gate_up" in key:
            repeats[2 if method == "modelopt" and array.ndim == 3 else 1] = wider
        elif "experts.down" in key and array.ndim > 2:
            repeats[1 if method == "modelopt" else 2] = wider
        tensors[key] = array.tile(repeats[: array.ndim])
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((FIXTURES / name / "config.json").read_text())
    config |= {"num_local_experts": 4 * experts, "intermediate_size": 96 * wider}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = subprocess.run([sys.executable, "-c", LOADING, tmp_path, method], capture_output=True)
    assert done.returncode == 0, done.stderr
    held, peak = json.loads(done.stdout)
    planned = prepare(EngineOptions(model=str(tmp_path)))[1].weights_bytes
    assert planned <= held <= peak <= planned + 32 * 2**20 < 450 * 2**20 / 2
