"""What the engine knows about a model, whichever family it is of."""

from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.spec.formats import Encoding
from octavo.spec.graph import Graph
from octavo.spec.layers import LayerSpec
from octavo.spec.pooling import Pooler
from octavo.spec.profile import Profile
from octavo.spec.weights import Quantization


class Naming(NamedTuple):
    """How a checkpoint names its tensors."""

    prefixes: tuple[str, ...]  # that may come before a part's source; the longest first
    unread: tuple[str, ...] = ()  # modules that are no part of the text model
    aliases: tuple[tuple[str, str], ...] = ()  # other names of modules, each with the usual one
    interleaved_experts: bool = False  # fused ones are [inputs, outputs], with the gates even

    def source(self, name: str) -> str:
        name = "." + name.removeprefix(next(filter(name.startswith, self.prefixes), ""))
        for alias, usual in self.aliases:
            name = name.replace(f".{alias}.", f".{usual}.")
        return name[1:]

    def skips(self, name: str) -> bool:
        return self.source(name).startswith(tuple(f"{each}." for each in self.unread))


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    graph: Graph = field(repr=False)  # as it was traced: whole and unquantized
    naming: Naming
    stored_dtype: Encoding
    vocab_size: int
    hidden_size: int
    layers: int
    max_length: int
    tied: bool  # the output head is the token table
    quantization: Quantization | None = None
    fp8_cache: bool = False  # the checkpoint was made for an FP8 cache, which `auto` then is
    cache_profile: Profile | None = None  # what --kv-cache-profile names, once it is read
    pooler: Pooler | None = None  # then the graph has no head
    adapter_slots: int = 0
    draft: "ModelConfig | None" = None  # a model that drafts for it, or its MTP head
    warnings: tuple[str, ...] = field(default=(), compare=False)  # about the checkpoint

    @property
    def specs(self) -> dict[int, LayerSpec]:
        return self.graph.specs

    @property
    def encoder(self) -> bool:
        """Its keys and values last only through their layer, so all layers share one's room."""
        return not all(spec.causal for spec in self.specs.values())

    @property
    def most_stages(self) -> int:
        """A cache must be in one pipeline stage with the layers that read it."""
        sources = (op.source for op in self.graph.attentions.values())
        return 1 + min((each for each in sources if each is not None), default=self.layers - 1)
