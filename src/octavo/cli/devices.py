"""`octavo devices`"""

import textwrap
from collections import Counter
from dataclasses import dataclass, replace

from octavo.cli.parser import Parser
from octavo.planning import accelerators, host
from octavo.spec.devices import CHIPS, SOURCES, Device
from octavo.spec.flags import Flags, flag
from octavo.spec.plan import format_bytes
from octavo.spec.values import boolean

_HEADINGS = ("--device", "target", "memory", "on chip", "fp8 is", "native formats", "")


@dataclass(frozen=True)
class DevicesOptions(Flags):
    sources: bool = flag(False, boolean, "show where each figure comes from")


def run(prog: str, argv: list[str]) -> None:
    [own] = Parser(prog, "Lists the devices that can be planned for.", DevicesOptions).read(argv)
    if own.sources:
        _print_sources()
        return
    cpu = host.cpu()
    rows = [_row("cpu", cpu, "present" + (f"; memory by {cpu.limit}" if cpu.limit else ""))]
    present, problems = accelerators.present(host.ROOT)
    for kind, found in present.items():
        for device, count in Counter(replace(each, free_bytes=None) for each in found).items():
            rows.append(_row(kind, device, f"present: {count} x {device.name}"))
    _print_table([_HEADINGS, *rows, *(_row(n, c.device, c.note) for n, c in CHIPS.items())])
    for problem in problems:
        print(f"\n{textwrap.fill(problem, 100)}")
    print("\n`octavo plan` sizes a model for any of these, and --interpret plays one on the CPU.")


def _row(name: str, device: Device, note: str) -> tuple[str, ...]:
    return (
        name,
        "" if device.is_host else device.isa,
        format_bytes(device.memory_bytes),
        format_bytes(device.on_chip_bytes) if device.on_chip_bytes else "",
        device.fp8.value.removeprefix("fp8_"),
        " ".join(each.value.removeprefix("fp8_") for each in device.native),
        note,
    )


def _print_sources() -> None:
    rows = [(n, c.memory_source, c.on_chip_source, c.native_source) for n, c in CHIPS.items()]
    _print_table([("--device", "memory", "on chip", "native formats"), *rows])
    print("\nThe figures of a device that is present are read from the system.\n")
    for key, source in SOURCES.items():
        print(textwrap.fill(source, 100, initial_indent=f"{key:14}", subsequent_indent=" " * 14))


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
