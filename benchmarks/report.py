"""Turns results into tables and a plot. `python -m benchmarks.report` rewrites the docs' own."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PEERS = ("eager", "compile", "liger", "xla")


def as_json(results):
    """A row to a line, so that a change reads well."""
    rows = ",\n".join(f"  {json.dumps(row)}" for row in results["rows"])
    return json.dumps({**results, "rows": "ROWS"}).replace('"ROWS"', f"[\n{rows}\n]") + "\n"


def remark(row):
    ours = row.get("normcupy")
    if ours is None:
        return ""
    notes = [
        f"behind {peer}"
        for peer in PEERS
        if ours > row.get(peer, ours) * (1 if peer == "xla" else 1.03)
    ]
    return ", ".join(notes + ["**short**"] * (ours > 1.02 * row.get("target", ours)))


def table(rows):
    rows = [{**row, "note": remark(row)} for row in rows]
    columns = [
        key
        for key in dict.fromkeys(key for row in rows for key in row)
        if key not in ("suite", "note")
    ]
    columns += ["note"] * any(row["note"] for row in rows)

    def cell(value):
        return f"{value:.{2 if value < 10 else 1}f}" if isinstance(value, float) else str(value)

    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(key, "")) for key in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_suite(results):
    suites = dict.fromkeys(row["suite"] for row in results["rows"])
    return {suite: [row for row in results["rows"] if row["suite"] == suite] for suite in suites}


def tables(results):
    parts = (f"## {suite}\n\n{table(rows)}" for suite, rows in by_suite(results).items())
    return "\n\n".join([results["device"], *parts])


def plot(results, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(12, 7.5), layout="constrained")
    for panel, name, title in zip(panels, ("fwd", "bwd"), ("Forward", "Backward"), strict=True):
        rows = [row for row in by_suite(results)["targets"] if row["pass"] == name]
        labels = [
            f"{row['op']} {row['shape']}{' fp32' * (row['dtype'] == 'float32')}" for row in rows
        ]
        panel.axvline(1, color="black", linewidth=0.8)
        for key, label, style in (
            ("eager", "torch eager", {"color": "#bbbbbb", "marker": "s"}),
            ("compile", "torch.compile", {"color": "#e69f00", "marker": "^"}),
            (
                "best_peer",
                "best of seven peers (earlier run)",
                {"color": "#555555", "marker": "|", "s": 120},
            ),
            ("normcupy", "normcupy", {"color": "#0072b2", "marker": "o"}),
        ):
            panel.scatter([row[key] for row in rows], labels, label=label, **style)
        ticks = [1, 1.5, 2, 3, 5, 10, 20, 50]
        panel.set(xscale="log", title=title, xlabel="time / memory floor (lower is better)")
        panel.set_xticks(ticks, map(str, ticks))
        panel.minorticks_off()
        panel.invert_yaxis()
        panel.grid(axis="y", alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(results["device"])
    figure.savefig(path, dpi=90)


def with_tables(page, results):
    """Refills what lies between <!-- suite --> and <!-- end -->."""
    suites = by_suite(results)
    pattern = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}{table(suites[match[2]])}\n{match[3]}", page)


if __name__ == "__main__":
    measured = json.loads((DOCS / "performance.json").read_text())
    page = DOCS / "performance.md"
    page.write_text(with_tables(page.read_text(), measured))
    plot(measured, DOCS / "performance.png")
