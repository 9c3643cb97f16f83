"""`make gpu` keeps its results and goes on after a failure, a crash and a deadline."""

import time

from benchmarks import gpu_run, journal

CASES = """
import os, time
def test_fails(): assert 0, "the reason"
def test_crashes(): os.abort()
def test_passes(): pass
def test_hangs(): time.sleep(600)
"""


def test_it_goes_on_and_writes_as_it_goes(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    results, log = tmp_path / "results.jsonl", tmp_path / "log"
    assert gpu_run.run_until_done([str(tmp_path), "-k", "not hangs"], results, log, time.monotonic() + 120)
    entries = [entry for key, entry in journal.read(results).items() if key != "machine"]
    assert [entry["outcome"] for entry in entries] == ["failed", "crashed", "passed"]
    assert "the reason" in entries[0]["error"]
    assert not gpu_run.run_until_done([str(tmp_path)], results, log, time.monotonic() + 15)
    assert [entry["outcome"] for entry in journal.read(results).values() if "hangs" in entry["id"]] == ["cut off"]
    assert not gpu_run.summarise("cases", results, True)
