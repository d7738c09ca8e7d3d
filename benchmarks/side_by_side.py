"""Times Octavo, vLLM, OpenVINO GenAI and llama.cpp on the same requests, in alternation.

The first run installs the peers from PyPI, converts the models and chooses each peer's settings by
a short trial; later runs reuse all that. It needs Linux, a C++ compiler and a quiet machine. The
results are saved as JSON as they come, and at the end as Markdown tables and a chart. A quantized
workload also gives the size of each engine's weights and their KL from float32.
"""

import argparse
import functools
import signal
import sys
from pathlib import Path

from contest.chart import draw
from contest.field import OCTAVO, PEERS, SMALL, VARIANTS, WORKLOADS, Size, peers, set_up
from contest.install import Folder, log
from contest.limits import cores, measure_rates, processor
from contest.processes import Engines
from contest.results import Race, Results
from contest.rounds import Referee
from contest.table import table

TINY = Size(2, 16, 4)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, folder = parser.add_argument, Path(__file__).parent / ".peers"
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    add("--variants", nargs="+", choices=VARIANTS, default=[], help="of Octavo, to run as well")
    add("--rounds", type=int, default=3)
    add("--behind", type=float, default=1.4, help="times the best peer's time: one round only")
    add("--cut-off", type=float, default=2.5, help="times the best time: not even one round")
    add("--folder", type=Path, default=folder, help="for the peers, models, trials and logs")
    add("--output", type=Path, help="a name for the .json, .md, .svg and .png files")
    add("--smoke", action="store_true", help="install, compile and run all at a tiny size")
    add("--redraw", type=Path, nargs="+", metavar="JSON", help="only write the table and chart")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    if not all(each >= 1 for each in (args.rounds, args.behind, args.cut_off)):
        parser.error("--rounds, --behind and --cut-off must each be at least 1")
    usual = args.redraw[0] if args.redraw else args.folder / ("smoke" if args.smoke else "results")
    name = args.output or usual
    args.output = str(name.with_suffix("") if name.suffix == ".json" else name)
    return args


def compete(args: argparse.Namespace, results: Results) -> None:
    folder, rates = Folder(args.folder), measure_rates()
    everyone = [OCTAVO, *(each for each in peers(rates) if each.engine in args.peers)]
    everyone += (each for name in dict.fromkeys(args.variants) for each in VARIANTS[name])
    if "avx2" in args.variants and "avx512.float" not in rates:
        log("The avx2 variant is left out: this processor has no AVX-512 for it to forgo.")
        everyone = [each for each in everyone if each.isa != "avx2"]
    fields = {
        name: [set_up(who, workload) for who in everyone if who.runs(name)]
        for name, workload in WORKLOADS.items()
        if name in (args.workloads or WORKLOADS)
    }

    for name, field in fields.items():
        for who in field:
            for settings in who.candidates:
                folder.provide(who.engine, SMALL, settings)
                folder.provide(who.engine, WORKLOADS[name].model, settings)

    def report(name: str, race: Race) -> None:
        results.races[name] = race
        results.save(Path(f"{args.output}.json"))

    engines, model = Engines(folder), SMALL
    referee = Referee(folder, engines, args.rounds, args.behind, args.cut_off, not args.smoke)
    try:
        for name, field in fields.items():
            workload = WORKLOADS[name]
            if args.smoke:
                workload = workload._replace(size=TINY, trial=TINY)
            log(f"{name}: {workload.size}")
            if workload.model != model:
                engines.close_all()
            model = workload.model
            referee.run(workload, field, functools.partial(report, name))
    finally:
        engines.close_all()


def publish(results: Results, output: str) -> None:
    if results.races:
        print(text := table(results), end="")
        Path(f"{output}.md").write_text(text, encoding="utf-8")
        for kind in ("svg", "png"):
            draw(results, Path(f"{output}.{kind}"))
        log(f"Wrote {output}.*")


def main() -> None:
    args = parse()
    Path(args.output).parent.mkdir(parents=True, exist_ok=True)
    if args.redraw:
        try:
            results = Results.load(args.redraw)
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot redraw: {error}")
        if not (merged := Path(f"{args.output}.json")).exists():
            results.save(merged)
        wanted = args.workloads or WORKLOADS
        results.races = {name: results.races[name] for name in wanted if name in results.races}
        return publish(results, args.output)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results(f"{len(cores())} threads of {processor()}")
    try:
        compete(args, results)
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    finally:
        publish(results, args.output)
    if any(entry.failed for race in results.races.values() for entry in race.entries):
        sys.exit("An engine failed, as the table shows.")


if __name__ == "__main__":
    main()
