"""Edited checkpoints, the commands, and Transformers with a rounded cache as the oracle."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (safetensors needs its bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file
from support import edit_json

from octavo.checkpoint.source import Source
from octavo.cli.main import main
from octavo.frontend.tokenizer import FILES

# Heads of 32 values are rotated whole.
SMALL = {"head_dim": 32, "num_hidden_layers": 4}
OUTLIERS = {30: 110, 31: 395, 62: 250, 63: 180}  # by channel: a key bias like Qwen2's
VERSION_1 = Path(__file__).with_name("profile-v1.json")  # for SmolLM2, of 6.5 bits


def edited(model, folder, change=None, **config):
    """A copy of a model. `change` may alter the dictionary of its tensors."""
    source = Source(str(model))
    folder.mkdir(exist_ok=True)
    for file in source.find_all(FILES):
        shutil.copyfile(file, folder / file.name)
    tensors = load_file(source.find("model.safetensors"))
    if change:
        change(tensors)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def with_key_bias(model, folder, biases):
    """A Llama as a Qwen2, with {layer: {channel: value}} added to its keys before rotary."""

    def change(tensors):
        for name, weight in list(tensors.items()):
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                bias = np.zeros(len(weight), weight.dtype)
                if "k_proj" in name:
                    for channel, value in biases.get(int(name.split(".")[2]), {}).items():
                        bias[channel] = value
                tensors[name.replace("weight", "bias")] = bias

    return edited(model, folder, change, architectures=["Qwen2ForCausalLM"], model_type="qwen2")


def with_large_keys(model, folder, factors, head_size):
    """The same function, with {pair of RoPE: power of two} times the keys in every head."""

    def change(tensors):
        for name, weight in tensors.items():
            if power := {"k_proj": 1, "q_proj": -1}.get(name.split(".")[-2]):
                halves = weight.reshape(-1, head_size // 2, weight.shape[1])
                for pair, factor in factors.items():
                    halves[:, pair] *= float(factor) ** power

    return edited(model, folder, change)


def with_swinging_keys(model, folder, layers, factor=400):
    """In these layers of a `SMALL` model, keys swing widely in two slow channels at once, which
    cancel in a score. Neither a centre nor a balance takes that away."""

    def change(tensors):
        for layer in layers:
            names = (f"model.layers.{layer}.self_attn.{each}_proj.weight" for each in "qk")
            q, k = (tensors[name].reshape(-1, 32, 90) for name in names)
            q[:, 14], q[:, 15] = 3 * q[:, 14], -3 * q[:, 14]
            k[:, 14:16] += factor * k[:, :1]

    return edited(model, folder, change, rope_parameters={"rope_theta": 1e8})


def octavo(*arguments):
    """The status, the output and the errors of a command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(each) for each in arguments])
    return status, out.getvalue(), err.getvalue()


def as_json(*arguments):
    status, out, err = octavo(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def refusal(*arguments):
    status, out, err = octavo(*arguments)
    assert (status, out) == (2, ""), err
    return err.splitlines()[-1]


def save_ids(path, *documents):
    Path(path).write_text("".join(json.dumps({"prompt_token_ids": d}) + "\n" for d in documents))
    return path


def fp8(x, scale=1.0):
    import torch

    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def rotated(x):
    import torch

    hadamard = torch.ones(1, 1)
    while len(hadamard) < x.shape[-1]:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, hadamard)
    return x @ hadamard


def int8(x):
    x = rotated(x)
    step = (x.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    return rotated((x / step).round().clamp(-127, 127) * step)


class Oracle:
    """Transformers in float32."""

    def __init__(self, model):
        import torch
        import transformers
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        def attend(module, q, k, v, *arguments, store=None, attention=None, **keywords):
            if attention:
                return attention(module.layer_idx, q, k, v).transpose(1, 2), None
            k, v = store(module.layer_idx, k, v) if store else (k, v)
            return sdpa_attention_forward(module, q, k, v, *arguments, **keywords)

        transformers.AttentionInterface.register("rounded", attend)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="rounded"
        )

    def logprobs(self, tokens, store=None, last=0, attention=None):
        """After each token but the last, or the `last` of those.

        `store(layer, k, v)` gives what a cache would return for [1, heads, tokens, channels].
        `attention(layer, q, k, v)` takes the place of all of attention.
        """
        import torch

        with torch.no_grad():
            hooks = {"store": store, "attention": attention}
            found = self._model(torch.tensor([tokens[:-1]]), logits_to_keep=last, **hooks)
        return found.logits[0].log_softmax(-1).numpy()


def divergence(true, other):
    """The KL of each row. `other` may be logits."""
    import torch

    true, other = (torch.tensor(each).double().log_softmax(-1) for each in (true, other))
    return (true.exp() * (true - other)).sum(-1).numpy()
