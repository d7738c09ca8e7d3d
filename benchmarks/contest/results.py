"""What a run found, and the JSON that holds it. The table and the chart need nothing else."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from contest.field import Settings, Size

_VERSION = 1


class Quality(NamedTuple):
    """Of an engine's quantized weights."""

    bytes: int  # of the workload's model
    small_bytes: int
    kl: float  # of the small model


@dataclass
class Entry:
    """One contestant on one workload."""

    name: str
    version: str
    is_peer: bool
    settings: Settings
    limit: float = 0  # the least seconds that the machine's peaks allow
    seconds: list[float] = field(default_factory=list)  # of each round
    over: float | None = None  # the seconds after which it was cut off
    failed: bool = False
    first_tokens: list[int] = field(default_factory=list)  # show that all ran the same model
    quality: Quality | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Race:
    model: str
    size: Size
    entries: list[Entry]  # Octavo's is first
    rates: dict[str, float] = field(default_factory=dict)  # the best before any of its rounds

    @property
    def quantization(self) -> str | None:
        return self.entries[0].settings.get("quantization")

    def rivals(self) -> list[Entry]:
        """Octavo and its peers, without the variants."""
        return [self.entries[0], *(each for each in self.entries if each.is_peer)]

    def best_peer(self) -> Entry | None:
        finished = (each for each in self.entries if each.is_peer and each.seconds)
        return min(finished, key=lambda each: each.median, default=None)

    def ratios(self, entry: Entry) -> list[float]:
        """Its time over Octavo's, round by round."""
        pairs = zip(entry.seconds, self.entries[0].seconds, strict=False)
        return [theirs / ours for theirs, ours in pairs]


@dataclass
class Results:
    machine: str
    races: dict[str, Race] = field(default_factory=dict)

    def by_weights(self) -> tuple[dict[str, Race], dict[str, Race]]:
        """The races with 16-bit weights, and those with quantized ones."""
        quantized = {name: race for name, race in self.races.items() if race.quantization}
        return {name: race for name, race in self.races.items() if name not in quantized}, quantized

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": _VERSION} | asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, paths: list[Path]) -> "Results":
        """Of a workload that is in several files, the last counts."""
        files = [json.loads(path.read_text(encoding="utf-8-sig")) for path in paths]
        if any(not isinstance(file, dict) or file.get("version") != _VERSION for file in files):
            raise ValueError(f"not results of version {_VERSION}")
        if len({file["machine"] for file in files}) > 1:
            raise ValueError("the results are from different machines")
        results = cls(files[0]["machine"])
        for name, race in (each for file in files for each in file["races"].items()):
            entries = [Entry(**each) for each in race["entries"]]
            for entry in entries:
                entry.quality = entry.quality and Quality(*entry.quality)
            results.races[name] = Race(race["model"], Size(*race["size"]), entries, race["rates"])
        return results
