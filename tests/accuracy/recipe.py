"""`int8` and `int4` as the manual describes them, simulated inside Transformers' Llama or Qwen2."""

import torch
from accuracy.rig import Oracle, int8, rotated
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from octavo.accuracy import passage
from octavo.planning.inputs import gather
from octavo.spec.options import EngineOptions


def int4(x):
    groups = rotated(x).unflatten(-1, (-1, 32))
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    best, least = groups, torch.full_like(extreme, torch.inf)
    for tenths in range(69, 91, 3):
        codes = (groups / extreme * -tenths / 10).round().clamp(-8, 7)
        scale = (codes * groups).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True)
        error = (codes * scale - groups).square().sum(-1, keepdim=True)
        best = torch.where(error < least, codes * scale.bfloat16().float(), best)
        least = torch.minimum(error, least)
    return rotated(best.flatten(-2))


class Recipe(Oracle):
    def __init__(self, model):
        super().__init__(model)
        source, inputs = gather(options := EngineOptions(model=str(model), device="cpu"))
        tokens, before, after = passage.tokens(options, source, inputs.config), [], []

        def keep(layer, q, k, v):
            after.append((q, k))
            return self._plain(q, k, v)

        layers = self._model.model.layers
        hooks = [
            each.self_attn.k_proj.register_forward_hook(lambda *call: before.append(call[2]))
            for each in layers
        ]
        self.logprobs([*tokens, 0], attention=keep)
        for hook in hooks:
            hook.remove()
        self._means, self._balances = [], []
        for layer, (unturned, (q, k)) in enumerate(zip(before, after, strict=True)):
            self._means.append(unturned[0, 1:].mean(0).view(1, k.shape[1], 1, -1))
            by_kv_head = q[:, :, 1:].reshape(1, k.shape[1], -1, k.shape[3])
            centred = (k - self._centres(layer, len(tokens)))[:, :, 1:]
            self._balances.append((_by_pair(by_kv_head) / _by_pair(centred)) ** 0.25)

    def keys(self, layer, k, codec):
        centres, balance = self._centres(layer, k.shape[2]), self._balances[layer]
        return codec((k - centres) * balance) / balance + centres

    def int4(self, layer, q, k, v):
        """An `attention` for `logprobs`."""
        at = torch.arange(k.shape[2])
        past, near = at <= at[:, None], (at < 16) | (at // 16 > at[:, None] // 16 - 4)
        k = torch.cat([self.keys(layer, k, int8), self.keys(layer, k, int4)], 2)
        v = torch.cat([int8(v), int4(v)], 2)
        return self._plain(q, k, v, torch.cat([past & near, past & ~near], 1))

    def _centres(self, layer, count):
        mean = self._means[layer]
        positions = torch.arange(-(-count // 64) * 64)[None]
        _, turned = apply_rotary_pos_emb(mean, mean, *self._model.model.rotary_emb(mean, positions))
        return turned.unflatten(2, (-1, 64)).mean(3).repeat_interleave(64, 2)[:, :, :count]

    def _plain(self, q, k, v, mask=None):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def _by_pair(x):
    """Mean squares, over the head's median."""
    squares = x.square().mean(2, keepdim=True)
    squares = squares + squares.roll(x.shape[3] // 2, 3)
    return squares / squares.quantile(0.5, dim=3, keepdim=True)
