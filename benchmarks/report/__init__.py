"""Turns the data file into the docs' charts and figures."""

import re

from benchmarks.report.sections import SECTIONS

SPAN = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_tables(page, results):
    """Refills what lies between each <!-- section --> and its <!-- end -->."""
    return SPAN.sub(lambda span: f"{span[1]}{SECTIONS[span[2]](results)}\n{span[3]}", page)
