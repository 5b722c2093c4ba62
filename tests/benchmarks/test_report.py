"""The data file, and the figures that the docs take from it."""

import re

import pytest

from benchmarks.harness import results
from benchmarks.report import charts, with_tables
from benchmarks.report.sections import SECTIONS
from benchmarks.report.tables import tables

pytestmark = pytest.mark.no_gpu


def job(variant, ms, card="H100", version="0.2.0", run="a"):
    figures = dict.fromkeys(("wall_ms", "gpu_ms", "glue_ms", "reserved_gib", "wait_s"), ms)
    source = {"card": card, "version": version, "run": run}
    return {"suite": "jobs", "case": "pretrain_gpt2", "variant": variant, **figures, **source}


def page(rows, *sections):
    spans = "".join(f"<!-- {name} -->\nstale 9.99\n<!-- end -->\n" for name in sections)
    return " ".join(with_tables(spans, {"runs": {}, "rows": rows}).split())


def test_new_rows_replace_their_own_and_keep_the_others(tmp_path):
    path = tmp_path / "rows.json"
    kept = [job("patch", 1, run="c"), job("eager", 1, run="b"), job("patch", 1, "H200", run="d")]
    for row in (job("patch", 2), *kept):
        new = {"runs": {row["run"]: {}}, "rows": [row]}
        results.save(results.merged(results.load(path), new), path)
    assert results.load(path) == {"runs": {"b": {}, "c": {}, "d": {}}, "rows": kept}


def test_the_report_shows_no_figure_without_a_row():
    assert not re.search(r"\d\.\d", page([], *SECTIONS))


def test_a_job_is_held_to_the_best_of_inductors_ways(tmp_path):
    times = {"eager": 8.0, "inductor_graphs": 4.0, "inductor_block_graphs": 2.0}
    rows = [*(job(*each) for each in times.items()), job("patch_graphs", 2.0)]
    text = page(rows, *SECTIONS)
    assert "4.00 times as fast as eager torch and 1.00 times as fast as torch.compile with" in text
    assert "No peer that was measured is ahead." in text
    rows[-1]["wall_ms"] = 2.2
    assert "graphs, over the best peer's: Pretrain GPT-2, 1.10." in page(rows, "behind")
    charts.draw_all({"rows": rows}, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["performance.png"]


def test_no_ratio_mixes_cards_and_the_newest_version_is_shown():
    old = [job("patch_graphs", 5.0, version="0.1.0", run="z"), job("inductor_graphs", 1.0)]
    rows = [*old, job("patch_graphs", 2.0, "H200"), job("eager", 6.0, "H200")]
    text = page(rows, "headline", "job_steps", "behind")
    assert "is 3.00 times as fast as eager torch. (normcupy 0.2.0 on an H200.)" in text
    assert "H100" not in text and "torch.compile" not in text
    assert len(list(tables(rows))) == 2
    with pytest.raises(ValueError, match="different cards"):
        results.pivoted(rows)


def test_single_ops_are_shown_for_each_card_and_the_headline_is_from_the_one_with_peers():
    def op(variant, over_floor, card, run):
        case = {"suite": "ops", "case": "rms 4x8 bfloat16", "pass": "fwd", "floor_us": 1.0}
        source = {"card": card, "version": "0.2.0", "run": run}
        return case | {"variant": variant, "over_floor": over_floor} | source

    rows = [op("normcupy", 1.0, "H100", "a"), op("eager", 3.0, "H100", "a")]
    text = page([*rows, op("normcupy", 1.25, "H200", "b")], "headline", "kernels")
    assert "3.00 times as fast as eager torch. (normcupy 0.2.0 on an H100.)" in text
    assert "| Named ops | 1 | 1.25 | | | normcupy 0.2.0 on an H200 |" in text
