"""A mixture of experts, in the place of an MLP."""

from dataclasses import dataclass
from typing import Any

from octavo.graph.builder import Builder, Value
from octavo.spec.fields import Fields
from octavo.spec.ops import MOST_CHOSEN, MOST_EXPERTS, Activate, Activation
from octavo.spec.weights import Role


@dataclass(frozen=True)
class Mixture:
    count: int
    top: int
    size: int  # of an expert's MLP
    activation: Activate

    @classmethod
    def read(
        cls,
        fields: Fields,
        count: int,
        top: int,
        size: int,
        function: Activation,
        count_key: str = "num_local_experts",
        top_key: str = "num_experts_per_tok",
    ) -> "Mixture":
        """`count` and `top` are the family's defaults."""
        for key in dict.fromkeys(("num_experts", "num_local_experts", count_key)):
            count = fields.size(key, count, high=MOST_EXPERTS)
        top = fields.size(top_key, top, high=MOST_CHOSEN)
        if top > count:
            fields.refuse(f"{top_key} is {top}, but there are {count} experts")
        return cls(count, top, size, Activate(function, gated=True))

    def route(
        self, g: Builder, x: Value, module: str, biased: bool = False, **settings: Any
    ) -> Value:
        """`settings` are those of `Builder.route`."""
        logits = g.linear(x, Role.ROUTER, [module], (self.count,), bias=biased)
        return g.route(logits, self.top, **settings)

    def mix(self, g: Builder, x: Value, routes: Value, module: str, bias: bool = False) -> Value:
        *up, down = (f"{module}.{{}}.{each}_proj" for each in ("gate", "up", "down"))
        up = up if self.activation.gated else up[1:]
        return g.experts(x, routes, up, down, self.size, self.activation, bias)
