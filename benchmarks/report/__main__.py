"""Merges runs into docs/performance.json, then rewrites the docs' charts and figures from it."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.report import charts, with_tables

DOCS = results.RECORDED.parent
PAGES = [DOCS / "performance.md", DOCS.parent / "README.md"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="files from --json, the oldest first")
    recorded = results.load(results.RECORDED)
    for path in parser.parse_args().runs:
        if not path.exists():
            parser.error(f"there is no file {path}")
        recorded = results.merged(recorded, results.load(path))
    if len(devices := {run["device"] for run in recorded["runs"].values()}) > 1:
        parser.error(f"times from different GPUs cannot be compared: {', '.join(sorted(devices))}")
    results.save(recorded, results.RECORDED)
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), recorded))
    charts.draw_all(recorded, DOCS)


if __name__ == "__main__":
    main()
