"""Chooses each peer's settings by a short trial, then times the contestants in alternation."""

import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from contest.field import SMALL, Contestant, Settings, Size, Workload
from contest.install import Folder, log, version
from contest.limits import Costs, Peaks, cores, measure_rates, processor
from contest.processes import EngineError, Engines, Setup
from contest.quality import Evaluator
from contest.results import Entry, Race

_TRIAL_RUNS = 3


@dataclass
class Referee:
    folder: Folder
    engines: Engines
    rounds: int
    behind: float  # a peer this far behind the best peer runs only the first round
    cut_off: float  # and this far behind the best time of all, it does not finish that
    keep_trials: bool = True
    _trials: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._evaluator = Evaluator(self.folder)
        self._file = self.folder.root / "trials.json"
        if self.keep_trials and self._file.exists():
            self._trials = json.loads(self._file.read_text())

    def choose(self, who: Contestant, trial: Size) -> tuple[float, Settings]:
        """The fastest settings, with their seconds. Each has one trial on a machine."""
        best = math.inf, who.candidates[0]
        if who.engine == "octavo":
            return best
        changed = (best[1] | each for each in who.changes)  # lazy: of the best by then
        for settings in itertools.chain(who.candidates, changed):
            if (seconds := self._try(Setup(who.engine, SMALL, settings), trial, best[0])) < best[0]:
                best = seconds, settings
        return best

    def _try(self, setup: Setup, trial: Size, allowed: float) -> float:
        key = f"{processor()}, {len(cores())} threads, {version(setup.engine)}: {setup} {trial}"
        if key not in self._trials:
            try:
                runs = (self.engines.run(setup, trial, allowed) for _ in range(_TRIAL_RUNS))
                self._trials[key] = min(run.seconds for run in runs)
            except EngineError as error:
                log(f"  {error}")
                return math.inf
            log(f"  trial {trial} of {setup}: {self._trials[key]:.2f} s")
            if self.keep_trials:
                self._file.write_text(json.dumps(self._trials, indent=1))
        return self._trials[key]

    def run(
        self, workload: Workload, contestants: list[Contestant], report: Callable[[Race], None]
    ) -> None:
        """Reports the race so far after each run."""
        chosen = {who.name: self.choose(who, workload.trial) for who in contestants}
        # Octavo and the likeliest winner among the peers set the times that the others must meet.
        order = sorted(contestants, key=lambda c: (c.engine != "octavo", chosen[c.name][0]))
        entries = {
            who.name: Entry(who.name, version(who.engine), who.is_peer, chosen[who.name][1])
            for who in contestants
        }
        for who in contestants if workload.bits < 16 else []:
            entry = entries[who.name]
            try:
                entry.quality = self._evaluator.quality(who.engine, workload.model, entry.settings)
            except EngineError as error:
                log(f"  {error}")
        race = Race(workload.model, workload.size, list(entries.values()))
        config = self.folder.config(workload.model)
        for number in range(self.rounds):
            rates = measure_rates()
            race.rates = {key: max(rate, race.rates.get(key, 0)) for key, rate in rates.items()}
            for who in contestants:
                costs = Costs(config, who.weight_bits, who.cache_bits)
                peaks = Peaks.of(race.rates, who.isa, quantized=who.weight_bits < 16)
                entries[who.name].limit = costs.limit(peaks, *workload.size)
            for who in order:
                entry = entries[who.name]
                if not number or self._goes_on(race, entry):
                    allowed = math.inf if number else self._allowed(race, entry)
                    self._time(Setup(who.engine, race.model, entry.settings), race, entry, allowed)
                    report(race)

    def _time(self, setup: Setup, race: Race, entry: Entry, allowed: float) -> None:
        try:
            seconds, outputs = self.engines.run(setup, race.size, allowed)
        except EngineError as error:
            log(f"  {error}")
            entry.failed = True
            return
        if outputs is None:
            entry.over = allowed
        else:
            entry.seconds.append(seconds)
            entry.first_tokens = [each[0] for each in outputs]
        log(f"  {entry.name}: {seconds:.2f} s{'' if outputs else ', cut off'}")

    def _allowed(self, race: Race, entry: Entry) -> float:
        """Only a peer that would have run no second round is cut off."""
        if not entry.is_peer or not (rival := race.best_peer()):
            return math.inf
        fastest = min(each.median for each in (race.entries[0], rival) if each.seconds)
        return max(self.cut_off * fastest, self.behind * rival.median)

    def _goes_on(self, race: Race, entry: Entry) -> bool:
        if entry.failed or not entry.seconds:
            return False
        firsts = [each.seconds[0] for each in race.entries if each.is_peer and each.seconds]
        return not entry.is_peer or entry.seconds[0] <= self.behind * min(firsts)
