"""Rows as Markdown tables."""

from benchmarks.harness.results import pivoted

UNPRINTED = ("suite", "card", "version", "run", "largest_glue")


def cell(value):
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "" if value is None else str(value)


def table(lines):
    """Each line maps headings to values."""
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    cells = [[cell(line.get(heading)) for heading in headings] for line in lines]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *cells]
    )


def kernel_lines(rows):
    for (case, name), variants in sorted(pivoted(rows).items()):
        first = variants.get("normcupy") or next(iter(variants.values()))
        line = {"case": case, "pass": name, "floor_us": first.get("floor_us")}
        peaks = {
            f"{key} GiB": row["peak_gib"] for key, row in variants.items() if "peak_gib" in row
        }
        yield line | {variant: row["over_floor"] for variant, row in variants.items()} | peaks


def other_lines(rows):
    for row in sorted(rows, key=lambda row: (row["case"], row["variant"])):
        line = {key: row[key] for key in row if key not in UNPRINTED}
        yield line | ({"difference": f"{row['difference']:.1e}"} if "difference" in row else {})


def tables(rows):
    """Yields a table of all the figures for each suite and card."""
    for suite, card in dict.fromkeys((row["suite"], row["card"]) for row in rows):
        own = [row for row in rows if (row["suite"], row["card"]) == (suite, card)]
        lines = kernel_lines if "over_floor" in own[0] else other_lines
        yield f"## {suite}, on an {card}\n\n{table(list(lines(own)))}\n"
