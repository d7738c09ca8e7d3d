"""`octavo calibrate`"""

import shlex
from dataclasses import dataclass

from octavo.accuracy import texts
from octavo.accuracy.calibration import Calibration, calibrate
from octavo.accuracy.scoring import WINDOW, Subject
from octavo.cli.parser import Parser
from octavo.spec import values
from octavo.spec.files import write_file
from octavo.spec.flags import Flags, dashed, flag
from octavo.spec.options import EngineOptions
from octavo.spec.profile import profile_text

_TOKENS = 1024
_TASKS = "prose", "recall"


@dataclass(frozen=True)
class CalibrateOptions(Flags):
    bits: float | None = flag(
        None, values.positive(32), "most bits for a value on average, with scales, such as 6.5"
    )
    output: str = flag("profile.json", values.text, "the file to write", "-o")
    text: str | None = flag(None, values.text, "a file of plain text or JSONL (default: built in)")
    max_tokens: int | None = flag(
        None,
        values.integer(2),
        f"most tokens of the text to use (default: {_TOKENS}), in windows of --max-model-len "
        f"(default: {WINDOW})",
    )


def run(prog: str, argv: list[str]) -> None:
    purpose = "Chooses each layer's cache formats: the most accurate within an average of bits."
    parser = Parser(prog, purpose, CalibrateOptions, EngineOptions)
    own, options = parser.read(argv)
    if own.bits is None:
        parser.error("no size was given: pass --bits, such as --bits 6.5")
    for name in ("kv_cache_dtype", "kv_cache_dtype_skip_layers", "kv_cache_profile"):
        if getattr(options, name) != options.flags()[name].default:
            parser.error(f"it chooses the formats itself: leave {dashed(name)} out")
    try:
        path = values.output_file(own.output)
    except ValueError as error:
        parser.error(f"--output {error}")

    tokens = own.max_tokens or max(_TOKENS, options.max_model_len or 0)
    subject = Subject(options, own.text or str(texts.CALIBRATION), tokens)
    found = calibrate(subject, own.bits)
    bits = found.profile.format.bits(subject.inputs.config.specs)
    kls = dict(zip(("kl", "recall_kl"), found.kl.round(7).tolist(), strict=False))
    notes = {"bits": round(bits, 4), "tokens": len(subject.positions), **kls}
    write_file(path, profile_text(found.profile, notes).encode())
    print(_table(found))
    figures = (f"{1e6 * kl:,.0f} on {task}" for kl, task in zip(found.kl, _TASKS, strict=False))
    print(
        f"\n{bits:.2f} bits a value. KL from the {subject.dtype.value} cache on this text, in "
        f"millionths of a nat: {' and '.join(figures)}.\n"
        f"Pass --kv-cache-profile {shlex.quote(own.output)} to serve, or to eval for other text."
    )


def _table(found: Calibration) -> str:
    layers = found.profile.format.layers
    width = max(len(each.value) for layer in layers for each in layer) + 2
    titles = (f"{f'{task}, in {side}':>14}" for task in _TASKS[: len(found.kl)] for side in "KV")
    lines = [" " * (7 + 2 * width + 3) + "KL of int4", f"layer  {'K':{width}}{'V':{width}}"]
    lines[1] += "".join(titles)
    for index, kls in found.sensitivity.items():
        k, v = layers[index]
        figures = "".join(f"{1e6 * each:14,.0f}" for each in kls.flat)
        lines.append(f"{index:5}  {k.value:{width}}{v.value:{width}}{figures}")
    return "\n".join(lines)
