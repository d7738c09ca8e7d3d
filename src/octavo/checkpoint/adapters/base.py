"""The served model, as an adapter must fit it: its modules, and what loading did to them."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from octavo.checkpoint.adapters.settings import MERGE
from octavo.checkpoint.adapters.tensors import read_rows
from octavo.checkpoint.files import FLOATS, Stored, TensorFiles
from octavo.checkpoint.header import Entry, read_header
from octavo.checkpoint.leftovers import TASK_HEADS
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_adapting
from octavo.console import log
from octavo.graph.adapters import adaptable
from octavo.graph.sharding import lower, weight_table
from octavo.spec import ops
from octavo.spec.adapters import Factors
from octavo.spec.errors import OctavoError, shown
from octavo.spec.formats import Encoding
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.weights import Part, Role, Weight

_ROWS_AT_A_TIME = 1024
_SAMPLED_ROWS = 8
# What the name of a quantized copy adds to its original's.
_COPY = re.compile(r"[-_.](awq|gptq|bnb|unsloth|quantized|\w*(fp|int|bf)\d|w\d+a\d|\d+bit).*")


class Target(NamedTuple):
    """A module that has a site."""

    source: str
    inputs: int
    outputs: int
    table: bool
    transposed: bool


class Base:
    def __init__(self, options: EngineOptions, source: Source, plan: Plan) -> None:
        self._options, self._source, self._config = options, source, plan.config
        self._dummy = options.dummy_weights
        self._doubted = ""  # the last base that a warning named
        self.name, self.naming = source.name, plan.config.naming
        self.sites, self.rank = plan.config.graph.sites, options.max_lora_rank
        self.largest = 65504 if plan.dtype is Encoding.FLOAT16 else 3e38
        self._weights = {part.source: w for w in plan.config.graph.weights for part in w.parts}
        pooler = plan.config.pooler
        head = pooler.head.weights if pooler and pooler.head else []
        self._of_pooler = {part.source for weight in head for part in weight.parts}
        self._of_pooler |= {"lm_head.weight"} if pooler and pooler.verdict else set()
        self._targets = {
            part.source: _target(op, part) for op in self.sites.values() for part in op.weight.parts
        }

    def skips(self, name: str) -> bool:
        """Whether a tensor never runs, as in a vision tower or the head of another task."""
        source = self.naming.source(name)
        if self._config.pooler and (head := TASK_HEADS.match(source)):
            return not any(each.startswith(head[0]) for each in self._of_pooler)
        return self.naming.skips(name)

    def target(self, module: str) -> Target:
        source = self.naming.source(f"{module}.weight")
        if target := self._targets.get(source):
            return target
        weight = self._weights.get(source)
        if ".experts." in source and any(each.experts for each in self._weights.values()):
            problem = "Octavo has no adapters for routed experts"
        elif source in self._of_pooler:
            problem = "Octavo has no adapters for a pooler's head"
        elif weight is None:
            raise self.mismatch(f"it changes {module}, and no such module runs here")
        elif any(op.weight == weight for op in adaptable(self._config.graph).values()):
            raise OctavoError(
                f"it changes {module}, which --lora-target-modules leaves out. "
                f"Add {module.rpartition('.')[2]} there."
            )
        else:
            problem = "Octavo has no adapters for that module"
        raise OctavoError(f"it changes {module}, and {problem}. {MERGE}")

    def mismatch(self, problem: str) -> OctavoError:
        return OctavoError(
            f"it was not made for {self.name}: {problem}. Serve the base that it was trained on."
        )

    def check_layers(self, sources: Collection[str], endings: tuple[str, ...]) -> None:
        """The adapter of a model with fewer layers has all the right names and shapes."""
        last = max((self._weights[each].layer or 0 for each in sources), default=0)
        # Transformers may have another name for a module, and then PEFT passed it by.
        met = tuple({f"{e}.weight" for e in endings for s in sources if s.endswith(f"{e}.weight")})
        for source in self._targets:
            if (self._weights[source].layer or 0) > last and source.endswith(met):
                raise self.mismatch(f"it ends at layer {last}, but would cover {source} here")

    def check_name(self, name: str) -> None:
        """A name alone proves nothing, as copies have others. Weights that are at hand do."""
        if name in ("", self.name, self._doubted):
            return
        same = None
        with suppress(Exception):  # it may be no model here, or a damaged one
            other = Source(name, None, self._options.download_dir, False)
            same = None if self._dummy else self._compare(other)
        if same is False:
            raise OctavoError(
                f"it was made for {shown(name)}, whose weights are not those of {self.name}. Serve "
                "that model or, to use it all the same, remove base_model_name_or_path from "
                "adapter_config.json."
            )
        if same is None and _stem(name) != _stem(self.name):
            log.warning(
                "An adapter was made for %s. Unless %s is a copy of that, its answers are wrong.",
                shown(name),
                self.name,
            )
            self._doubted = name

    def check_shape_of_copy(self, name: str, entry: Entry) -> None:
        """PEFT saves the token table and the head whole, beside their factors."""
        weight = self._weights.get(self.naming.source(name))
        if weight is None or weight.role not in (Role.TOKENS, Role.HEAD, Role.BIAS):
            raise OctavoError(f"it holds {name}, which is no factor of LoRA. {MERGE}")
        shape = (weight.rows, weight.columns) if weight.columns else (weight.rows,)
        if entry.shape[1:] != shape[1:]:
            raise self.mismatch(f"its {name} has the shape {list(entry.shape)}, not {list(shape)}")
        if entry.shape != shape:
            raise OctavoError(
                f"its {name} has the shape {list(entry.shape)}, not {list(shape)}: the vocabulary "
                f"is not that of {self.name}. {MERGE}"
            )

    def check_copy(self, name: str, entry: Entry) -> None:
        source = self.naming.source(name)
        sources = [source]
        if self._config.tied and self._weights[source].columns:
            table = weight_table(self._config)[0].parts[0]
            sources = [table.source, *table.aliases]
        with self._reading():
            stored = None if self._dummy else next(filter(None, map(self._plain, sources)), None)
            if stored is None:  # quantized, so only its shape is known
                return
            own = stored.array()
        for start in range(0, entry.shape[0], _ROWS_AT_A_TIME):
            stop = start + _ROWS_AT_A_TIME
            if not _alike(read_rows(entry, start, stop), own[start:stop]):
                raise OctavoError(
                    f"it holds a {name} that is not that of {self.name}. Serve the base that it "
                    "was trained on or, if that tensor was trained too, merge the two with PEFT."
                )

    def as_loaded(self, site: str, factors: Factors) -> Factors:
        """For the site's channels as loading has left them: rescaled, or in another order."""
        if not self._moves_channels:
            return factors
        sites = lower(self._config, 1, range(self._config.layers)).sites
        with self._reading():
            return self._adapt(sites[site].weight, factors)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError):
            raise OctavoError(
                f"it needs the files of {self.name}, which have changed. Start Octavo again."
            ) from None

    @cached_property
    def _files(self) -> TensorFiles:
        return TensorFiles(self._source, self.naming)

    @cached_property
    def _moves_channels(self) -> bool:
        scheme = self._config.quantization
        if scheme is None or self._dummy:
            return False
        return scheme.at_load or any(each.format.reordered for each in scheme.storage.values())

    @cached_property
    def _adapt(self) -> Callable[[Weight, Factors], Factors]:
        return open_adapting(TensorFiles(self._source, self.naming), self._config)

    def _plain(self, source: str) -> Stored | None:
        stored = self._files.tensors.get(source)
        return stored if stored and stored.dtype in FLOATS else None

    def _compare(self, other: Source) -> bool | None:
        """By the first rows of each matrix. Quantizing may rescale any but the token table."""
        found = {
            self.naming.source(key): entry
            for path in other.weights_at_hand()
            for key, entry in read_header(path).items()
        }
        matrices = [each for each, weight in self._weights.items() if weight.columns]
        scheme = self._config.quantization
        if (scheme and not scheme.at_load) or any(
            entry.dtype not in FLOATS and len(entry.shape) > 1 for entry in found.values()
        ):
            del matrices[1:]
        verdicts = []
        for source in matrices:
            stored, entry = self._plain(source), found.get(source)
            if stored and entry and entry.dtype in FLOATS:
                rows = read_rows(entry, 0, _SAMPLED_ROWS)
                verdicts.append(_alike(rows, stored.array()[:_SAMPLED_ROWS]))
        return all(verdicts) if verdicts else None


def _target(op: ops.Matmul | ops.Embed, part: Part) -> Target:
    weight, rows = op.weight, part.cut.whole if part.cut else part.rows
    if isinstance(op, ops.Embed):
        return Target(part.source, rows, weight.columns or 0, True, False)
    return Target(part.source, weight.columns or 0, rows, False, weight.transposed)


def _alike(one: np.ndarray, other: np.ndarray) -> bool:
    """But for rounding to a 16-bit type."""
    if np.array_equal(one, other := other.astype(np.float32)):  # as is usual, and quick
        return True
    return one.shape == other.shape and np.allclose(one, other, 2**-7, 1e-7)


def _stem(name: str) -> str:
    return _COPY.sub("", re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower())
