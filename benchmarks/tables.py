"""Rows as Markdown tables, for the terminal."""

from benchmarks.results import pivoted
from benchmarks.targets import TOLERANCE, glue_over_inductor, kernel_target, model_targets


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


def against(ratio, target):
    if ratio is None or target is None:
        return None
    return f"{target:.2f}" + " **missed**" * (ratio > TOLERANCE * target)


def kernel_lines(rows):
    for (case, name), variants in pivoted(rows).items():
        first = next(iter(variants.values()))
        times = {variant: row["over_floor"] for variant, row in variants.items()}
        line = {"case": case, "pass": name, "floor_us": first["floor_us"]}
        yield line | {"target": against(times.get("normcupy"), kernel_target(first))} | times


def model_lines(rows):
    for (model, _), variants in sorted(pivoted(rows).items()):
        for variant, row in variants.items():
            line = {key: value for key, value in row.items() if isinstance(value, int | float)}
            line = {"case": model, "variant": variant, **line}
            if "difference" in row:
                line["difference"] = f"{row['difference']:.1e}"
            if target := model_targets()[model].get(variant):
                ratio = glue_over_inductor(variants, variant)
                line |= {"over_inductor": ratio, "target": against(ratio, target)}
            yield line


def other_lines(rows):
    return ({key: row[key] for key in row if key not in ("suite", "run")} for row in rows)


def tables(rows):
    for suite in dict.fromkeys(row["suite"] for row in rows):
        own = [row for row in rows if row["suite"] == suite]
        kernels = "over_floor" in own[0]
        lines = model_lines if suite == "models" else kernel_lines if kernels else other_lines
        yield f"## {suite}\n\n{table(list(lines(own)))}\n"
