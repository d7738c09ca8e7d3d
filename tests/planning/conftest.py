import json

import pytest

from octavo.cli.main import main
from octavo.planning import host

_LLAMA_3 = {
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
}
_SHAPES = {
    "8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True},
    "72b-gptq": {
        "architectures": ["Qwen2ForCausalLM"],
        "hidden_size": 8192,
        "intermediate_size": 29696,
        "max_position_embeddings": 32768,
        "num_attention_heads": 64,
        "num_hidden_layers": 80,
        "num_key_value_heads": 8,
        "quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True},
        "torch_dtype": "float16",
        "vocab_size": 152064,
    },
    "135m": _LLAMA_3
    | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    | {"vocab_size": 49152, "max_position_embeddings": 8192},
    "gpt2": {"model_type": "gpt2"},
    "tiny": _LLAMA_3
    | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 100}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 512},
}


@pytest.fixture(scope="session")
def shapes():
    """The `config.json` of some models, by a short name."""
    return _SHAPES


@pytest.fixture
def model(tmp_path_factory):
    """Makes a folder with a shape's `config.json` and nothing else."""

    def make(shape, **changes):
        folder = tmp_path_factory.mktemp(shape)
        (folder / "config.json").write_text(json.dumps(_SHAPES[shape] | changes))
        return folder

    return make


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stands in for /proc and /sys with 64 GiB, all free, and 16 cores. Call it to add files."""

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for kind in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{kind}_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("VLLM_CPU_KVCACHE_SPACE", raising=False)
    write({"proc/meminfo": f"MemTotal: {2**26} kB\nMemAvailable: {2**26} kB"})
    return write


class Command:
    """Runs `octavo` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words, status=0):
        """What it printed: the results if it must succeed, else the error."""
        self._capsys.readouterr()
        returned = main([str(word) for word in words])
        out, err = self._capsys.readouterr()
        assert returned == status, out + err
        return err if status else out

    def plan(self, *words):
        return json.loads(self("plan", *words, "--json"))

    def refusal(self, *words):
        return self("plan", *words, status=2)


@pytest.fixture
def octavo(capsys, machine):
    return Command(capsys)
