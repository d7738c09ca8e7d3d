"""SmolLM3: Llama with some layers that have no RoPE, and may have a window instead."""

from collections.abc import Sequence
from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv, sliding_layers
from octavo.models.rope import read_rope
from octavo.spec.errors import shown
from octavo.spec.fields import Fields


def smollm3(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(
        fields, max_position_embeddings=32768, num_key_value_heads=4, tie_word_embeddings=True
    )
    rope, length = read_rope(fields, c.head_size, c.max_length, theta=2e6)
    rotates = _layers_with_rope(fields, c.layers)
    windows = _windows(fields, rotates)
    bias, mlp_bias = (fields.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", c.layers):
        spec = c.spec(windows[index])
        qkv = project_qkv(g, norm(x, "input_layernorm"), spec, bias=bias)
        x += attend(g, qkv, spec, rope if rotates[index] else None, c.hidden_size, bias=bias)
        x += mlp(g, norm(x, "post_attention_layernorm"), c.mlp_size, c.activation, bias=mlp_bias)
    return Traced(g.logits(norm(x, "norm"), c.vocab_size), length, c.tied)


def _layers_with_rope(fields: Fields, layers: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for a layer with RoPE."""
    interval = fields.size("no_rope_layer_interval", 4)
    flags = fields.get("no_rope_layers", list, None)
    if flags is None:
        return [number % interval > 0 for number in range(1, layers + 1)]
    if len(flags) < layers:
        fields.refuse(f"no_rope_layers has {len(flags)} items for {layers} layers")
    if bad := [each for each in flags if type(each) is not int or each not in (0, 1)]:
        fields.refuse(f"no_rope_layers has {shown(bad[0])}, not 0 or 1")
    return [each == 1 for each in flags[:layers]]


def _windows(fields: Fields, rotates: Sequence[bool]) -> list[int | None]:
    """Transformers' masks follow `layer_types`, even if `use_sliding_window` is false."""
    window = fields.size("sliding_window", None)
    wanted = fields.get("use_sliding_window", bool, False) and window is not None
    sliding = sliding_layers(fields, len(rotates), lambda index: wanted and not rotates[index])
    if window is None and any(sliding):
        fields.refuse("layer_types has sliding_attention, but sliding_window is missing")
    return [window if each else None for each in sliding]
