import codecs
import json
import socket
import subprocess
import sys

import pytest

from octavo.spec.devices import CHIPS, SOURCES

NAMES = "cpu t4 a100 a100-40gb a10 a10g l4 l40s rtx4090 rtx5090 rtx-pro-6000 h100 h200 b200"
NAMES += " mi50 mi250 mi300x w7900 tpu-v4 tpu-v5e tpu-v5p tpu-v6e tpu-v7x"


def test_the_text_shows_the_format_the_bar_and_the_other_formats(octavo, model):
    command = [model("8b"), "--device", "w7900", "--kv-cache-dtype", "fp8"]
    plan, lines = octavo.plan(*command), octavo("plan", *command).splitlines()
    assert "KV cache  fp8_e4m3 (what fp8 stands for on w7900; converted in software)" in lines
    [bar] = [line.strip("[]") for line in lines if line.startswith("[")]
    assert bar.count("#") / len(bar) == pytest.approx(14.96 / 48, abs=0.02)
    assert [line[2:9] for line in lines if "(estimate)" in line] == ["working", "runtime"]
    parts = ("weights", "kv_cache", "working", "runtime", "reserve")
    assert sum(plan[f"{part}_bytes"] for part in parts) == 48 * 2**30
    assert len(plan["formats"]) == 8
    for row in plan["formats"]:
        name = row["kv_cache_dtype"]
        tokens = octavo.plan(*command, "--kv-cache-dtype", name)["kv_cache_tokens"]
        assert row["kv_cache_tokens"] == tokens
        assert any(line[2:].split()[:2] == [name, f"{tokens:,}"] for line in lines)


def test_the_plan_shows_adapters_and_drafts(octavo, model):
    command = [model("8b"), "--device", "h100", "--kv-cache-memory-bytes", "32G"]
    bare = octavo.plan(*command)
    assert (bare["speculation"], bare["adapters_bytes"], bare["draft_bytes"]) == (None, 0, 0)
    assert "draft" not in octavo("plan", *command).lower()
    command += ["--enable-lora", "--spec-method", "draft_model", "--spec-model", model("1b")]
    plan, text = octavo.plan(*command), octavo("plan", *command)
    assert plan["adapters_bytes"] == plan["weights_bytes"] - bare["weights_bytes"] > 0
    assert plan["speculation"]["method"] == "draft_model"
    parts = ("weights", "kv_cache", "working", "runtime", "draft", "reserve")
    assert sum(plan[f"{part}_bytes"] for part in parts) == plan["memory_bytes"]
    assert f"Adapters  {plan['adapters_bytes'] / 2**20:.0f} MiB of the weights" in text
    assert "Drafts    draft_model, up to 7 tokens; its weights take 2.30 GiB" in text
    assert f"% draft model {plan['draft_bytes'] / 2**30:11.2f} GiB" in text


def test_planning_imports_no_arrays_and_no_framework(model):
    script = (
        "import sys; from octavo.cli.main import main; status = main(sys.argv[1:]);"
        "heavy = {'numpy', 'torch', 'jax', 'transformers', 'huggingface_hub'} & set(sys.modules);"
        "sys.exit(status or ' '.join(heavy) or 0)"
    )
    command = [sys.executable, "-c", script, "plan", model("8b"), "--device", "h100", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["kv_cache_dtype"] == "bfloat16"


def test_a_cached_config_needs_no_network(octavo, shapes, machine, monkeypatch):
    commit, cached = "a" * 40, "hub/models--acme--small"
    root = machine({f"{cached}/snapshots/{commit}/config.json": json.dumps(shapes["tiny"])})
    (root / cached / "refs").mkdir()
    (root / cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("asked"))
    assert octavo.plan("acme/small", "--download-dir", root / "hub")["max_model_len"] == 512


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_files_read_the_same_however_they_were_saved(octavo, model, shapes, save):
    folder = model("8b")
    clean = octavo.plan(folder, "--device", "h100", "-tp", 2, "--max-model-len", "4K")
    (folder / "config.json").write_bytes(save(json.dumps(shapes["8b"], indent=2)))
    flags = f"model: {folder}\ndevice: H100\ntensor-parallel-size: 2\nmax_model_len: 4K\n"
    flags += "port: 8001\nserved-model-name: a file for serve\n"
    (folder / "flags.yaml").write_bytes(save(flags))
    assert octavo.plan("--config", folder / "flags.yaml") == clean


def test_devices_lists_the_table_with_a_source_for_each_figure(octavo):
    listed = [line.split()[0] for line in octavo("devices").split("\n\n")[0].splitlines()[1:]]
    assert listed == NAMES.split()
    assert {source for chip in CHIPS.values() for source in chip[2:]} == set(SOURCES)
    assert "tpu_info.py" in octavo("devices", "--sources")


def test_collect_env_has_the_facts_and_no_secrets(octavo, monkeypatch):
    secret = "s3cr3t-value"
    for name in ("HF_TOKEN", "VLLM_API_KEY", "OPENAI_API_KEY", "HF_HOME", "OCTAVO_ANYTHING"):
        monkeypatch.setenv(name, secret)
    monkeypatch.setenv("https_proxy", f"http://user:{secret}@127.0.0.1:1")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "7")
    text = octavo("collect-env")
    assert secret not in text
    assert socket.gethostname() not in text.split()
    for fact in (
        "HF_TOKEN",
        "'7'",
        "portable",
        "transformers",
        "64.00 GiB",
        sys.version.split()[0],
    ):
        assert fact in text
