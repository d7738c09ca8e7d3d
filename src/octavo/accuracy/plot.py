"""Draws an evaluation: the error by layer and by position."""

import io
import math
from pathlib import Path
from typing import Any

from octavo.spec import values
from octavo.spec.errors import shown
from octavo.spec.files import write_file

_KINDS = ("png", "svg", "pdf", "jpg", "jpeg")


def plot_file(value: Any) -> str:
    """Parses `--plot`, so that what would fail is known before the measuring."""
    path = values.output_file(value)
    if _kind(path) not in _KINDS:
        raise ValueError(f"must end in .png, .svg, .pdf or .jpg, not {shown(value)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError(
            'needs matplotlib. Install octavo[plot]: in a clone, pip install ".[plot]"'
        ) from None
    return path


def draw(result: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, 5), layout="constrained")
    figure.suptitle(result["model"], parse_math=False)
    by_layer, by_position = figure.subplots(1, 2)
    by_layer.set(title="Error in attention's output", xlabel="layer", ylabel="%")
    by_position.set(title="KL from the baseline", xlabel="position", ylabel="millionths of a nat")
    baseline, *others = rows = result["formats"]
    lines: list[Any] = []
    labels = []
    for row in rows:
        style = {"marker": ".", "color": "gray" if row is baseline else f"C{len(lines) - 1}"}
        lines += by_layer.plot(_scaled(row["error_by_layer"], 100), **style)
        if row is not baseline:
            by_position.plot(result["positions"], _scaled(row["kl_by_position"], 1e6), **style)
        weights = row["quantization"] if row["quantization"] != baseline["quantization"] else None
        labels.append(row["kv_cache_dtype"] + (f", {weights} weights" if weights else ""))
    for axes, key, drawn in (
        (by_layer, "error_by_layer", rows),
        (by_position, "kl_by_position", others),
    ):
        if any(any(row[key]) for row in drawn):
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    for label in figure.legend(lines, labels, loc="outside lower center", ncols=4).get_texts():
        label.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format=_kind(path))
    write_file(path, image.getvalue())


def _kind(path: str) -> str:
    return Path(path).suffix[1:].lower()


def _scaled(series: list[float | None], factor: float) -> list[float]:
    """A gap stands for what a logarithmic axis cannot show."""
    return [factor * each if each else math.nan for each in series]
