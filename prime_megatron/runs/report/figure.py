"""Drawing panels with matplotlib, as SVG, PDF or PNG, at the size of a paper's column or page."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import matplotlib.style
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from prime_megatron.runs.report.panels import Line, Panel
from prime_megatron.support.text import on_one_line

# Okabe and Ito's colours, which can be told apart with any common colour blindness. Markers do the same in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vP"
_FONT = "DejaVu Sans"
_STYLE = {
    "text.parse_math": False,  # a name with two dollar signs is no formula
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "report",  # the same runs give the same file
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
_PANEL_INCHES = (3.4, 2.4)
_MAX_LABEL_CHARACTERS = 100


def draw(panels: Sequence[Panel], columns: int, caption: str, file_format: str, warn: Callable[[str], None]) -> bytes:
    """Return the file of a figure. `caption` says, above the legend, what the lines and the bands are."""
    texts = [text for panel in panels for text in (panel.title, panel.y_title, *(line.label for line in panel.lines))]
    fonts, missing = _fonts_for(set("".join(map(on_one_line, texts))))
    if file_format == "svg":  # whose viewer brings its own fonts
        missing = set()
    if missing:
        warn(f"No installed font has {''.join(sorted(missing))}, so the {file_format} has escapes in their place.")

    def written(text: str) -> str:
        if len(text) > _MAX_LABEL_CHARACTERS:
            text = f"{text[: _MAX_LABEL_CHARACTERS // 2]}…{text[-_MAX_LABEL_CHARACTERS // 2 :]}"
        return "".join(ascii(each)[1:-1] if each in missing else each for each in on_one_line(text))

    with (
        matplotlib.style.context(["default", _STYLE, {"font.family": [*fonts, "sans-serif"]}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # in an SVG, where it only affects the layout
        rows = math.ceil(len(panels) / columns)
        figure = Figure(figsize=(columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]), layout="constrained")
        names = list(dict.fromkeys(line.name for panel in panels for line in panel.lines))
        handles: dict[str, Line2D] = {}
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            for line in _side_by_side(panel.lines) if panel.is_doubling else panel.lines:
                handles.setdefault(line.label, _draw_line(axes, line, names.index(line.name), panel))
            _label_axes(axes, panel, written)
        labels = list(map(written, handles))
        # The legend hangs below the panels, where it covers no curve however many arms there are.
        legend_columns = max(1, min(len(labels), 54 * columns // (max(map(len, labels)) + 7)))
        figure.legend(
            handles.values(), labels, title=caption, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=legend_columns
        )
        file = io.BytesIO()
        figure.savefig(file, format=file_format, dpi=300, bbox_inches="tight", metadata=_UNDATED[file_format])
    return file.getvalue()


def _side_by_side(lines: Sequence[Line]) -> list[Line]:
    """Shift the lines a little along a doubling axis, so that their error bars do not cover each other."""
    factors = [2 ** (0.04 * (index - (len(lines) - 1) / 2)) for index in range(len(lines))]
    return [
        replace(line, places=[at * factor for at in line.places]) for line, factor in zip(lines, factors, strict=True)
    ]


def _draw_line(axes: Axes, line: Line, index: int, panel: Panel) -> Line2D:
    """Draw a line and its band or error bars, and return its sample for the legend."""
    scale, colour = 100 if panel.is_share else 1, _COLOURS[index % len(_COLOURS)]
    values, lows, highs = (
        [scale * getattr(each, name) for each in line.estimates] for name in ("value", "low", "high")
    )
    marker = _MARKERS[index % len(_MARKERS)]
    if len(values) == 1 or panel.is_doubling:
        axes.vlines(line.places, lows, highs, color=colour, linewidth=0.7, alpha=0.6)
    else:
        axes.fill_between(line.places, lows, highs, color=colour, alpha=0.15, linewidth=0)
    segments = range(len(values) - 1)
    for is_dashed, group in groupby(segments, lambda at: line.is_partial[at] or line.is_partial[at + 1]):
        own = list(group)
        part = slice(own[0], own[-1] + 2)
        axes.plot(line.places[part], values[part], color=colour, linewidth=1.3, linestyle="--" if is_dashed else "-")
    every = math.ceil(len(values) / 12)
    axes.plot(line.places[::-every], values[::-every], color=colour, marker=marker, markersize=2.8, linestyle="none")
    return Line2D([], [], color=colour, marker=marker, markersize=2.8, linewidth=1.3)


def _label_axes(axes: Axes, panel: Panel, written: Callable[[str], str]) -> None:
    y_title = f"{panel.y_title} (%)" if panel.is_share else panel.y_title
    axes.set(xlabel=panel.x_title, ylabel=written(y_title), title=written(panel.title))
    if panel.is_doubling:
        places = sorted({place for line in panel.lines for place in line.places})
        axes.set_xscale("log", base=2)
        axes.set_xticks(places, [f"{place:g}" for place in places])
        axes.set_xlim(places[0] / 1.25, places[-1] * 1.25)
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        if axes.get_xlim()[1] >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    means = [each.value for line in panel.lines for each in line.estimates]
    if panel.is_share and min(means) >= 0 and max(means) <= 1:  # the t interval of a few seeds can reach far beyond
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -2), min(high, 102))


def _fonts_for(characters: Iterable[str]) -> tuple[list[str], set[str]]:
    """Choose installed fonts that have these characters between them, and return the characters that none has."""
    fonts, missing = [], set(characters)
    entries = [entry for entry in font_manager.fontManager.ttflist if not entry.name.startswith("Last Resort")]
    upright = {entry.name for entry in entries if entry.style == "normal" and entry.weight == 400}
    for name in dict.fromkeys([_FONT, *sorted(upright)]):
        if not missing:
            break
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[name])))
        if found := {each for each in missing if font.get_char_index(ord(each))}:
            fonts.append(name)
            missing -= found
    return fonts, missing
