"""The docs' charts. Each takes the data file and a suite, and gives a figure or None."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from benchmarks.report import names
from benchmarks.report.tables import cell
from benchmarks.report.views import kernels, least, models, ratio, source

# Okabe and Ito's colours, which stay apart for colour-blind readers.
GREY, ORANGE, GREEN = "#bbbbbb", "#e69f00", "#009e73"
BLUE, SKY, PINK, RED = "#0072b2", "#56b4e9", "#cc79a7", "#d55e00"
MODEL_BARS = {
    "torch eager": (names.EAGER, GREY),
    "Liger": (names.LIGER, PINK),
    names.COMPILED: (names.COMPILED, ORANGE),
    names.GRAPHED: (names.GRAPHED, GREEN),
    "normcupy: patch(model)": (names.PATCH, BLUE),
    "normcupy: cuda_graphs=True": (names.REPLAYED, RED),
    'normcupy: backend="normcupy_inductor"': (names.OUR_BACKEND, SKY),
}
MARKERS = {
    "torch eager": {"color": GREY, "marker": "s"},
    "torch.compile": {"color": ORANGE, "marker": "^"},
    "Liger": {"color": PINK, "marker": "v"},
    "cuDNN": {"color": GREEN, "marker": "D"},
    "best peer": {"color": "black", "marker": "|", "markersize": 11},
    "normcupy": {"color": BLUE, "marker": "o"},
}
OVER_FLOOR = "time / memory floor (lower is better)"


def new_figure(width, height, **sharing):
    figure = Figure((width, height), layout="constrained")
    panels = figure.subplots(1, 2, **sharing)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
    return figure, panels


def add_legend(figure, columns, **style):
    handles = {}
    for panel in figure.axes:
        handles |= {label: h for h, label in zip(*panel.get_legend_handles_labels(), strict=True)}
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False, **style
    )


def set_ratio_ticks(axis):
    low, high = axis.get_view_interval()
    ticks = [tick for tick in (0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50) if low <= tick <= high]
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_ticks([], minor=True)


def model_bars(results, suite):
    measured = {name: rows for name, rows in models(results, suite).items() if "eager" in rows}
    if not measured:
        return None
    figure, panels = new_figure(11, 1.5 + 0.72 * len(measured), sharey=True)
    titles = {"wall_ms": "A whole step", "glue_ms": "Between matmuls, attention and convolutions"}
    for panel, (figure_name, title) in zip(panels, titles.items(), strict=True):
        for place, rows in enumerate(measured.values()):
            bars = [
                (label, ms, color)
                for label, (way, color) in MODEL_BARS.items()
                if (ms := least(rows, figure_name, way)) is not None
            ]
            for index, (label, ms, color) in enumerate(bars):
                y = place + 0.15 * (index - (len(bars) - 1) / 2)
                share = 100 * ratio(ms, rows["eager"][figure_name])
                bar = panel.barh(y, share, 0.15, color=color, label=label)
                panel.bar_label(bar, [f"{cell(ms)} ms"], padding=2, fontsize=7)
        panel.set(title=title, xlabel="time as a percentage of eager's (lower is better)")
        panel.margins(x=0.12)
        labels = [
            name + "\n(CUDA graphs\nif compiled)" * (name == names.DECODING) for name in measured
        ]
        panel.set_yticks(range(len(measured)), labels)
        panel.set_ylim(len(measured) - 0.5, -0.5)
    add_legend(figure, 6, fontsize=9)
    return figure


def times_of(kernel, shown):
    times = {**kernel.peers, "normcupy": kernel.ours}
    if kernel.peers:
        times["best peer"] = kernel.peers[kernel.best_peer]
    return {who: times.get(who, np.nan) for who in shown}


def dots(results, suite, shown):
    found = kernels(results, suite)
    cases = list(dict.fromkeys(kernel.case for kernel in found))
    if not cases:
        return None
    figure, panels = new_figure(11, 1.5 + 0.22 * len(cases), sharey=True, sharex=True)
    directions = [each for each in names.PASSES if any(k.direction == each for k in found)]
    for panel, direction in zip(panels, directions, strict=False):
        own = [kernel for kernel in found if kernel.direction == direction]
        places = [cases.index(kernel.case) for kernel in own]
        panel.axvline(1, color="black", linewidth=0.6)
        for who in shown:
            times = [times_of(kernel, shown)[who] for kernel in own]
            if not np.isnan(times).all():
                panel.plot(times, places, linestyle="", label=who, **MARKERS[who])
        panel.set(xscale="log", title=names.PASSES[direction].capitalize(), xlabel=OVER_FLOOR)
        panel.grid(axis="y", alpha=0.25)
    panels[0].set_yticks(range(len(cases)), map(names.kernel_name, cases), fontsize=9)
    panels[0].set_ylim(len(cases) - 0.4, -0.6)
    set_ratio_ticks(panels[0].xaxis)
    add_legend(figure, len(shown))
    return figure


def widths(results, suite):
    """RMSNorm in bfloat16, on inputs of at least 128 MB with aligned rows."""
    shown = ("torch eager", "torch.compile", "Liger", "cuDNN", "normcupy")
    found = []
    for kernel in kernels(results, suite, "ops"):
        op, shape, dtype = kernel.case.split()
        if (op, dtype) == ("rms", "bfloat16"):
            rows, width = map(int, shape.split("x"))
            found += [(width, kernel)] * (2 * rows * width > 128e6 and width % 8 == 0)
    if not found:
        return None
    figure, panels = new_figure(11, 4, sharey=True)
    for panel, direction in zip(panels, ("fwd", "bwd"), strict=True):
        own = [(width, kernel) for width, kernel in found if kernel.direction == direction]
        for who in shown:
            times = [times_of(kernel, shown)[who] for _, kernel in own]
            if not np.isnan(times).all():
                style = MARKERS[who] | {"markersize": 4, "linewidth": 1}
                panel.plot([width for width, _ in own], times, label=who, **style)
        panel.set(yscale="log", xscale="log", xlabel="width of a row")
        panel.set_title(f"RMSNorm, {names.PASSES[direction]}")
        panel.set_xticks(ticks := [4**power for power in range(3, 10)], map(str, ticks))
        panel.set_xticks([], minor=True)
        panel.grid(axis="y", alpha=0.25)
    panels[0].set_ylabel(OVER_FLOOR)
    set_ratio_ticks(panels[0].yaxis)
    add_legend(figure, len(shown))
    return figure


TORCH = ("torch eager", "torch.compile")
CHARTS = {
    "performance-ops": ("ops", partial(dots, shown=(*TORCH, "best peer", "normcupy"))),
    "performance-widths": ("sweep", widths),
    "performance-formulas": ("formulas", partial(dots, shown=(*TORCH, "normcupy"))),
}


def draw_all(results, folder):
    front = "jobs" if source(results, "jobs") else "models"
    for name, (suite, draw) in {"performance": (front, model_bars), **CHARTS}.items():
        if figure := draw(results, suite):
            style = {"x": 0.995, "horizontalalignment": "right", "fontsize": 8, "color": "grey"}
            figure.suptitle(source(results, suite), **style)
            figure.savefig(folder / f"{name}.png", dpi=100)
