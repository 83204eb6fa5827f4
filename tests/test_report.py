"""The report runs from a bare checkout, and no failure ends it."""

import subprocess
import sys

import pytest

import report


@pytest.mark.slow
def test_a_part_that_fails_or_hangs_does_not_end_the_report(tmp_path, monkeypatch, capsys):
    (scripts := tmp_path / "benchmarks").mkdir()
    codes = {"fails": "1 / 0", "hangs": "print('Started.'); import signal; signal.pause()"}
    for name, code in (codes | {"works": "print('Measured.')"}).items():
        (scripts / f"{name}.py").write_text(code)
    monkeypatch.setattr(report, "ROOT", tmp_path)
    monkeypatch.setattr(report, "PARTS", {x: f"{x}.py" for x in [*codes, "works"]})
    monkeypatch.setattr(report, "SECONDS_FOR_A_PART", 5)
    monkeypatch.setattr(sys, "argv", ["report.py"])
    with pytest.raises(SystemExit) as caught:
        report.main()
    text = (tmp_path / "out" / "report.md").read_text()
    assert caught.value.code and text == capsys.readouterr().out
    assert all(x in text for x in ("ZeroDivisionError", "Started.", "out of time", "Measured."))
    assert text.endswith("Failed: fails, hangs.\n")


@pytest.mark.slow
def test_the_reports_whole_programs_pass(tmp_path):
    command = [sys.executable, report.__file__, "programs", "--out", tmp_path / "report.md"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert not run.returncode and run.stdout.count("| passed |") == 5, run.stdout
