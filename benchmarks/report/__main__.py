"""Merges runs into docs/performance.json, then rewrites the docs' charts and figures from it."""

import argparse
from pathlib import Path

from benchmarks.harness import results
from benchmarks.report import charts, with_tables
from benchmarks.report.tables import tables

DOCS = results.RECORDED.parent
PAGES = [DOCS / "performance.md", DOCS.parent / "README.md"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="files from --json, the oldest first")
    parser.add_argument("--show", action="store_true", help="only print all the runs' figures")
    arguments = parser.parse_args()
    recorded = {"runs": {}, "rows": []} if arguments.show else results.load(results.RECORDED)
    for path in arguments.runs:
        if not path.exists():
            parser.error(f"there is no file {path}")
        recorded = results.merged(recorded, results.load(path))
    if arguments.show:
        print(*tables(recorded["rows"]), sep="\n")
        return
    results.save(recorded, results.RECORDED)
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), recorded))
    charts.draw_all(recorded, DOCS)


if __name__ == "__main__":
    main()
