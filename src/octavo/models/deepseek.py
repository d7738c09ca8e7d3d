"""DeepSeek V3 and Kimi K2: latent attention, and experts in groups."""

from dataclasses import replace
from functools import partial

from octavo.graph.builder import Builder, Value, cuts
from octavo.models.blocks import Decoder, Traced
from octavo.models.mixtures import deepseek_feed, drafting_layers, only
from octavo.models.rope import make_rope, rope_settings, yarn_growth
from octavo.spec.fields import Fields
from octavo.spec.layers import LayerSpec
from octavo.spec.weights import Role

_LARGEST = 512  # of a latent, and of the parts of a head
_INNER_EPSILON = 1e-6  # of the norms within attention, whatever the config says


def deepseek_v3(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=4096, head_dim=64)
    only(fields, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    feed = deepseek_feed(g, fields, c, count=256, size=2048, dense=3, groups=8, kept=4, scale=2.5)
    attention, norm = _LatentAttention(fields, c), partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", c.layers):
        x += attention.trace(g, norm(x, "input_layernorm"))
        x += feed(norm(x, "post_attention_layernorm"), index)
    logits = g.logits(norm(x, "norm"), c.vocab_size)
    return Traced(logits, attention.length, c.tied, drafting_layers(fields, c))


class _LatentAttention:
    """Keys and values are never expanded. The matrix that would make a head's keys is applied to
    its queries instead, and that for its values to its result."""

    def __init__(self, fields: Fields, c: Decoder) -> None:
        size = partial(fields.size, high=_LARGEST)
        self._plain, self._value = size("qk_nope_head_dim", 128), size("v_head_dim", 128)
        self._query_rank = fields.size("q_lora_rank", fields.unless_null("q_lora_rank", 1536))
        self._bias = fields.get("attention_bias", bool, False)
        latent = size("kv_lora_rank", 512)
        rotary, settings = size("qk_rope_head_dim", 64), rope_settings(fields)
        if rotary > latent:
            fields.refuse(f"qk_rope_head_dim must be at most kv_lora_rank, which is {latent}")
        scale = (self._plain + rotary) ** -0.5
        if settings.word("rope_type", "type") == "yarn" and settings.raw.get("mscale_all_dim"):
            scale *= yarn_growth(settings.number("factor"), settings.number("mscale_all_dim")) ** 2
        rope, self.length = make_rope(fields, settings, rotary, c.max_length)
        self._rope = replace(rope, interleaved=fields.get("rope_interleave", bool, True))
        self._spec = LayerSpec(c.heads, 1, latent, scale, rope_size=rotary)

    def trace(self, g: Builder, x: Value) -> Value:
        spec, plain, rank = self._spec, self._plain, self._query_rank
        heads, latent, rotary = spec.heads, spec.head_size, spec.rope_size
        modules = ["self_attn.q_a_proj"] * bool(rank) + ["self_attn.kv_a_proj_with_mqa"]
        lead = (rank,) if rank else ()
        narrow = g.linear(x, Role.LINEAR, modules, (*lead, latent + rotary), bias=self._bias)
        *low, v, k = g.split(narrow, (*lead, latent, rotary))
        v = g.norm(v, "self_attn.kv_a_layernorm", _INNER_EPSILON)

        q = g.norm(low[0], "self_attn.q_a_layernorm", _INNER_EPSILON) if rank else x
        parts = cuts("self_attn.q_b_proj" if rank else "self_attn.q_proj", (plain, rotary), heads)
        q_plain, q_rotary = (
            g.linear(q, Role.QKV, [part], (heads * size,), head_size=size)
            for part, size in zip(parts, (plain, rotary), strict=True)
        )
        keys, values = cuts("self_attn.kv_b_proj", (plain, self._value), heads)
        q_latent = g.by_head(q_plain, keys, heads, (plain, latent), transposed=True)
        y = g.attention((g.rope(q_rotary, self._rope), g.rope(k, self._rope), v, q_latent), spec)
        y = g.by_head(y, values, heads, (self._value, latent))
        return g.linear(y, Role.OUT, ["self_attn.o_proj"], (x.width,), bias=self._bias)
