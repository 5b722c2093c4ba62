"""The data file, which has a row for each measurement.

A row names its card, normcupy's version, and its run, which lists the commit and other packages.
"""

import json
from pathlib import Path

RECORDED = Path(__file__).parents[2] / "docs" / "performance.json"
OUR_VARIANTS = "normcupy.*|patch.*"


def identity(row):
    return row["card"], row["suite"], row["case"], row.get("pass"), row["variant"]


def failure(job, reason):
    return {"suite": "failed", "case": str(job), "error": reason}


def pivoted(rows):
    """The rows of each case and pass, by variant. Ratios are taken between them."""
    cases, rows = {}, list(rows)
    if len(cards := {row["card"] for row in rows}) > 1:
        raise ValueError(f"times from different cards cannot be compared: {sorted(cards)}")
    for row in rows:
        cases.setdefault((row["case"], row.get("pass")), {})[row["variant"]] = row
    return cases


def load(path):
    return json.loads(path.read_text()) if path.exists() else {"runs": {}, "rows": []}


def merged(old, new):
    """A new row takes the place of the one that measured the same thing on the same card."""
    rows = list({identity(row): row for row in old["rows"] + new["rows"]}.values())
    used = {row["run"] for row in rows}
    runs = {name: run for name, run in (old["runs"] | new["runs"]).items() if name in used}
    return {"runs": runs, "rows": rows}


def rounded(value):
    return float(f"{value:.4g}") if isinstance(value, float) else value


def save(results, path):
    """A row to a line, so that a change reads well. A run that is cut off leaves a whole file."""
    runs = (f"  {json.dumps(name)}: {json.dumps(run)}" for name, run in results["runs"].items())
    rows = (f"  {json.dumps({k: rounded(v) for k, v in row.items()})}" for row in results["rows"])
    runs, rows = ",\n".join(runs), ",\n".join(rows)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(f'{{"runs": {{\n{runs}\n}}, "rows": [\n{rows}\n]}}\n')
    partial.replace(path)
