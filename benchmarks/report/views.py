"""The data file's rows, arranged for the charts and the text."""

import re
from typing import NamedTuple

from packaging.version import Version

from benchmarks.harness.results import OUR_VARIANTS, pivoted
from benchmarks.report import names


def ours_among(rows):
    return [row for row in rows if re.fullmatch(OUR_VARIANTS, row["variant"])]


def rows_of(results, suite):
    """Gives the rows of one card: that with the most of ours at our newest version, and then the
    most of the peers'."""
    rows = [row for row in results["rows"] if row["suite"] == suite]

    def merit(card):
        own = [row for row in rows if row["card"] == card]
        versions = [Version(row["version"]) for row in ours_among(own)]
        return max(versions), versions.count(max(versions)), len(own), max(r["run"] for r in own)

    card = max({row["card"] for row in ours_among(rows)}, key=merit, default=None)
    return [row for row in rows if row["card"] == card]


def by_card(results):
    cards = sorted({row["card"] for row in results["rows"]})
    return [{"rows": [row for row in results["rows"] if row["card"] == card]} for card in cards]


def source(results, suite):
    """Names the version and card that a suite's figures are from."""
    ours = ours_among(rows_of(results, suite))
    versions = sorted({row["version"] for row in ours}, key=Version)
    return ours and f"normcupy {' and '.join(versions)} on an {ours[0]['card']}"


def cases_of(results, suite):
    return pivoted(rows_of(results, suite))


class Kernel(NamedTuple):
    """One pass of one case. Times are multiples of the floor."""

    case: str
    direction: str
    floor_us: float
    ours: float
    peers: dict  # by the name that the docs give them

    def __str__(self):
        return f"{names.kernel_name(self.case)} {names.PASSES[self.direction]}"

    @property
    def best_peer(self):
        return min(self.peers, key=self.peers.get, default=None)


def kernels(results, *suites):
    """Leaves out any suite that was not measured on the first one's card."""
    found, rows = [], [row for suite in suites for row in rows_of(results, suite)]
    same_card = (row for row in rows if row["card"] == rows[0]["card"])
    for (case, direction), variants in pivoted(same_card).items():
        if ours := variants.pop("normcupy", None):
            peers = {names.VARIANTS[key]: row["over_floor"] for key, row in variants.items()}
            found.append(Kernel(case, direction, ours["floor_us"], ours["over_floor"], peers))
    ops = list(names.OPS)

    def place(kernel):
        """Rows arrive in any order."""
        op, shape, dtype = kernel.case.split()
        sizes = [int(size) for size in shape.split("x")]
        return ops.index(op), dtype, sizes[::-1], kernel.direction == "bwd", kernel.direction

    return sorted(found, key=place)


def models(results, suite):
    """Gives each model's or job's rows by variant."""
    cases = cases_of(results, suite)
    return {name: cases[key, None] for key, name in names.MODELS.items() if (key, None) in cases}


def least(variants, figure, *ways):
    """Gives None if none of the ways was measured."""
    keys = [key for way in ways for key in names.WAYS[way] if key in variants]
    return min((variants[key][figure] for key in keys if figure in variants[key]), default=None)


def ratio(numerator, denominator):
    return None if numerator is None or denominator is None else numerator / denominator
