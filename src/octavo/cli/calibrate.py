"""`octavo calibrate`"""

import shlex
from dataclasses import dataclass

from octavo.accuracy import texts
from octavo.accuracy.calibration import Calibration, calibrate
from octavo.accuracy.output import write_whole
from octavo.accuracy.scoring import WINDOW, Subject
from octavo.cli.parser import Parser
from octavo.spec import values
from octavo.spec.flags import Flags, dashed, flag
from octavo.spec.options import EngineOptions
from octavo.spec.profile import profile_text

_TOKENS = 1024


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
    notes = {"bits": round(bits, 4), "tokens": len(subject.positions), "kl": round(found.kl, 7)}
    write_whole(path, profile_text(found.profile, notes).encode())
    print(_table(found))
    print(
        f"\n{bits:.2f} bits a value. KL from the {subject.dtype.value} cache is "
        f"{1e6 * found.kl:,.0f} millionths of a nat on this text.\n"
        f"Pass --kv-cache-profile {shlex.quote(own.output)} to serve, or to eval for other text."
    )


def _table(found: Calibration) -> str:
    layers = found.profile.format.layers
    width = max(len(each.value) for layer in layers for each in layer) + 2
    lines = [f"layer  {'K':{width}}{'V':{width}}KL of int4 in K        in V"]
    for index, (in_k, in_v) in found.sensitivity.items():
        k, v = layers[index]
        figures = f"{1e6 * in_k:15,.0f}{1e6 * in_v:12,.0f}"
        lines.append(f"{index:5}  {k.value:{width}}{v.value:{width}}{figures}")
    return "\n".join(lines)
