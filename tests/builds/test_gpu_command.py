"""`make gpu` keeps its results and goes on after a failure, a crash and a deadline."""

import subprocess
import sys
import time

import pytest

from benchmarks import gpu_run, journal
from tests.support.subsuite import ROOT

CASES = """
import os, time
def test_fails(): assert 0, "the reason"
def test_crashes(): os.abort()
def test_passes(): pass
def test_hangs(): time.sleep(600)
"""


def test_it_goes_on_and_writes_as_it_goes(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_broken.py").write_text("import absent")
    results, log = tmp_path / "results.jsonl", tmp_path / "log"
    assert gpu_run.run_until_done([str(tmp_path), "-k", "not hangs"], results, log, time.monotonic() + 120)
    entries = [entry for key, entry in journal.read(results).items() if key != "machine"]
    assert [entry["outcome"] for entry in entries] == ["failed", "failed", "crashed", "passed"]
    assert "absent" in entries[0]["error"]
    assert "the reason" in entries[1]["error"]
    assert not gpu_run.run_until_done([str(tmp_path)], results, log, time.monotonic() + 15)
    assert [entry["outcome"] for entry in journal.read(results).values() if "hangs" in entry["id"]] == ["cut off"]
    assert not gpu_run.summarise("cases", results, True)


def test_the_parts_run_in_order_and_a_failure_stops_none(tmp_path, monkeypatch):
    commands = []

    def run_command(command, log, deadline, **environment):
        commands.append(" ".join(command))
        return gpu_run.Outcome(1, 0)

    monkeypatch.setattr(gpu_run, "run_command", run_command)
    monkeypatch.setattr(gpu_run.shutil, "which", lambda name: name)
    monkeypatch.setattr(sys, "argv", ["gpu_run", f"--output={tmp_path}", "--processes=1"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert gpu_run.main() == 1
    marks = [
        "test_values",
        "test_models",
        " bench ",
        "sanitizer",
        "sanitizer",
        " tune",
        "cuda and not slow",
        "test_ops",
    ]
    assert [mark in command for mark, command in zip(marks, commands, strict=True)] == [True] * 8


@pytest.mark.slow
def test_the_tests_are_collected_with_only_the_gpu_hosts_packages():
    absent = ["trl", "datasets", "bitsandbytes", "torchao", "av", "num2words", "vllm", "build", "kernels"]
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main(sys.argv[1:]))"
    arguments = ["--collect-only", "-q", "-m", "cuda", "tests", "benchmarks"]
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
