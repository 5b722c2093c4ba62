"""The text and tables that hold the docs' measured figures."""

import itertools
import textwrap
from functools import partial
from statistics import geometric_mean

from packaging.version import Version

from benchmarks.report import names, tables
from benchmarks.report.names import (
    COMPILED,
    EAGER,
    GRAPHED,
    LIGER,
    MODULES,
    OUR_BACKEND,
    PATCH,
    REPLAYED,
)
from benchmarks.report.views import (
    by_card,
    cases_of,
    kernels,
    least,
    models,
    ratio,
    rows_of,
    source,
)

NOT_MEASURED = "This has not been measured."
NOISE = 1.02


def table(lines):
    """Leaves out the columns that hold nothing."""
    filled = [key for key in (lines or [()])[0] if any(line[key] is not None for line in lines)]
    lines = [{key: line[key] for key in filled} for line in lines]
    return tables.table(lines) if lines else NOT_MEASURED


def table_from(results, suite, lines):
    return table(lines) + (f"\n\nMeasured with {source(results, suite)}." if lines else "")


def paragraph(*sentences, indent=""):
    text = " ".join(filter(None, sentences)) or NOT_MEASURED
    return textwrap.fill(
        text, 100, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def listed(items):
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def mean_of(ratios):
    ratios = [each for each in ratios if each is not None]
    return geometric_mean(ratios) if ratios else None


def step_comparison(measured, subject, ours=PATCH):
    """Compares ours with each peer, on those of the models for which both were measured."""
    measured, clauses = [rows for rows in measured if least(rows, "wall_ms", ours)], []
    for peer in (EAGER, LIGER, COMPILED, GRAPHED):
        pairs = [[least(rows, "wall_ms", way) for way in (peer, ours)] for rows in measured]
        if ratios := [theirs / own for theirs, own in pairs if theirs]:
            fewer = f" (on {len(ratios)} of them)" if len(ratios) < len(measured) else ""
            name = "eager torch" if peer == EAGER else peer
            clauses.append(f"{geometric_mean(ratios):.2f} times as fast as {name}{fewer}")
    return clauses and f"On {len(measured)} {subject}, {ours} is {listed(clauses)}."


def wait_comparison(measured, figure, peer, ours=PATCH):
    pairs = [[least(rows, figure, way) for way in (ours, peer)] for rows in measured]
    if not (pairs := [pair for pair in pairs if all(pair)]):
        return None
    own, theirs = map(geometric_mean, zip(*pairs, strict=True))
    return f"It starts in {own:.0f} s, where {peer} takes {theirs:.0f} s."


def speed_up(found, peer=None):
    """Gives our mean speed over the peer's, or else over that of each case's best peer."""
    return mean_of(ratio(k.peers.get(peer or k.best_peer), k.ours) for k in found)


def headline(results):
    jobs, ops = models(results, "jobs").values(), kernels(results, "ops")
    # CUDA graphs decide decoding, which would swamp the mean.
    few = [rows for name, rows in models(results, "models").items() if name != names.DECODING]
    peers = {None: "the best peer of each", COMPILED: COMPILED, "torch eager": "eager torch"}
    speeds = [
        f"{mean:.2f} times as fast as {name}"
        for peer, name in peers.items()
        if (mean := speed_up(ops, peer))
    ]
    points = {
        "jobs": [
            step_comparison(jobs, "whole jobs of training, `generate` and denoising", REPLAYED),
            wait_comparison(jobs, "wait_s", GRAPHED, REPLAYED),
        ],
        "models": [
            step_comparison(few, "models of a few layers, with no loss, optimiser or CUDA graphs"),
            wait_comparison(few, "first_step_s", COMPILED),
        ],
        "ops": [speeds and f"On {len(ops)} cases of single ops, normcupy is {listed(speeds)}."],
    }
    bullets = [
        paragraph("-", *sentences, f"({source(results, suite)}.)", indent="  ")
        for suite, sentences in points.items()
        if sentences[0]
    ]
    return "\n".join(["These are geometric means.\n", *bullets]) if bullets else NOT_MEASURED


def columns(figure, *ways, heading=""):
    return {f"{heading}{way}": (figure, way) for way in ways}


def with_peer(figure, heading, *ways):
    """torch.compile's column holds the least of all its variants."""
    own = columns(figure, *ways, PATCH, heading=f"{heading}, ")
    return own | {f"{heading}, {COMPILED}": (figure, COMPILED, GRAPHED)}


def model_table(suite, shown, results):
    lines = [
        {"": name, **{heading: least(rows, *what) for heading, what in shown.items()}}
        for name, rows in models(results, suite).items()
    ]
    return table_from(results, suite, lines)


def span(values):
    ends = [f"{end(values):.2f}" for end in (min, max) if values]
    return " to ".join(dict.fromkeys(ends)) or None


def kernel_table(results):
    lines = []
    for (suite, name), card in itertools.product(names.KERNEL_SUITES.items(), by_card(results)):
        if found := kernels(card, suite):
            line = {"": name, "Cases": len(found)}
            line["Forward"] = span([k.ours for k in found if k.direction == "fwd"])
            line["Backward"] = span([k.ours for k in found if k.direction != "fwd"])
            line |= {"Best peer": speed_up(found), COMPILED: speed_up(found, COMPILED)}
            line |= {EAGER: speed_up(found, "torch eager"), "Measured with": source(card, suite)}
            lines.append(line)
    return table(lines)


def losses(results):
    lines, cases = [], cases_of(results, "losses")
    for kernel in kernels(results, "losses"):
        line = {"": names.kernel_name(kernel.case), "Floor, ms": kernel.floor_us / 1e3}
        for variant, name in names.VARIANTS.items():
            row = cases[kernel.case, kernel.direction].get(variant)
            line[name] = row and f"{row['over_floor']:.2f} in {row['peak_gib']:.1f} GiB"
        lines.append(line)
    return table_from(results, "losses", lines)


def pairs_of(results, suite, figure, peer):
    """Gives our figure and the peer's for each case."""
    cases = sorted(cases_of(results, suite).items())
    return {
        ", ".join(filter(None, (case, names.PASSES.get(direction)))): (
            rows["normcupy"][figure],
            rows[peer][figure],
        )
        for (case, direction), rows in cases
        if {"normcupy", peer} <= rows.keys()
    }


def pair_table(suite, figure, peer, heading, results):
    lines = [
        {"": case, "normcupy": ours, heading: theirs, "Ratio": ours / theirs}
        for case, (ours, theirs) in pairs_of(results, suite, figure, peer).items()
    ]
    return table_from(results, suite, lines)


def first(results):
    rows = rows_of(results, "first")
    fwd, bwd, cupy = (
        span([row[key] for row in rows]) for key in ("fwd_s", "bwd_s", "import_cupy_s")
    )
    return paragraph(
        rows
        and f"A first forward pass takes {fwd} s, depending on the op, and a first backward pass "
        f"{bwd} s. Importing CuPy takes {cupy} s. Measured with {source(results, 'first')}."
    )


def behind(results):
    """Lists each measurement in which a peer is more than 2% ahead."""

    def over(*what):
        return {case: ours / theirs for case, (ours, theirs) in pairs_of(results, *what).items()}

    def steps(suite, ours, *peers, figure="wall_ms"):
        return {
            name: ratio(least(rows, figure, ours), least(rows, figure, *peers))
            for name, rows in models(results, suite).items()
        }

    of_jobs = partial(steps, "jobs", PATCH, EAGER, LIGER, COMPILED, GRAPHED)
    groups = {
        "A whole job's step with CUDA graphs, over the best peer's": steps(
            "jobs", REPLAYED, EAGER, LIGER, COMPILED, GRAPHED
        ),
        "A whole job's memory with CUDA graphs, over torch.compile's with them": steps(
            "jobs", REPLAYED, GRAPHED, figure="reserved_gib"
        ),
        "A whole job's glue, over the best peer's": of_jobs(figure="glue_ms"),
        "A whole job's memory, over the best peer's": of_jobs(figure="reserved_gib"),
        "A few layers with `patch`, over torch.compile": steps("models", PATCH, COMPILED),
        f"A few layers with {OUR_BACKEND}, over torch.compile": steps(
            "models", OUR_BACKEND, COMPILED
        ),
        f"A few layers with {MODULES}, over eager": steps("models", MODULES, EAGER),
        "A kernel, over the best peer's": {
            f"{k} against {k.best_peer}": k.ours / k.peers[k.best_peer]
            for suite in (*names.KERNEL_SUITES, "losses")
            for k in kernels(results, suite)
            if k.peers
        },
        "A layer's projections, over cuBLAS's": over("projections", "layer_us", "cublas"),
        "A call's host time, over torch's": over("calls", "host_us", "torch"),
        "A Flax block, over that with Flax's layers": over("flax", "block_us", "flax"),
    }
    bullets = []
    for group, ratios in groups.items():
        if found := [f"{what}, {r:.2f}" for what, r in ratios.items() if r and r > NOISE]:
            bullets.append(paragraph(f"- {group}: {'; '.join(found)}.", indent="  "))
    return "\n".join(bullets) or "No peer that was measured is ahead."


def packages(results):
    versions = {}
    for run in results["runs"].values():
        for name, version in run["versions"].items():
            versions.setdefault(name, set()).add(version)
    found = [f"{name} {' or '.join(sorted(own, key=Version))}" for name, own in versions.items()]
    return paragraph(found and f"The figures were measured with {listed(sorted(found))}.")


SECTIONS = {
    "headline": headline,
    "job_steps": partial(
        model_table,
        "jobs",
        columns("wall_ms", EAGER, LIGER, COMPILED, GRAPHED, PATCH, REPLAYED)
        | columns("gpu_ms", PATCH, heading="GPU's time, "),
    ),
    "job_costs": partial(
        model_table,
        "jobs",
        with_peer("glue_ms", "Glue", EAGER) | with_peer("reserved_gib", "GiB", EAGER),
    ),
    "job_graphs": partial(
        model_table,
        "jobs",
        columns("wait_s", PATCH, COMPILED, REPLAYED, GRAPHED, heading="Wait, ")
        | columns("reserved_gib", REPLAYED, GRAPHED, heading="GiB, "),
    ),
    "models": partial(
        model_table,
        "models",
        columns("wall_ms", EAGER, LIGER, COMPILED, MODULES, PATCH, OUR_BACKEND)
        | with_peer("glue_ms", "Glue"),
    ),
    "kernels": kernel_table,
    "losses": losses,
    "projections": partial(pair_table, "projections", "layer_us", "cublas", "cuBLAS"),
    "calls": partial(pair_table, "calls", "host_us", "torch", "torch"),
    "first": first,
    "flax": partial(pair_table, "flax", "block_us", "flax", "Flax's layers"),
    "behind": behind,
    "packages": packages,
}
