"""docs/architecture.md says that a figure is added in three files. This adds one to a copy of the package."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import llm_users

EDITS = {
    "datatypes/record.py": ("    no_text: bool = False\n", "    second_token_ms: float | None = None\n"),
    "clients/recording.py": ("            late_ms=late_ms,\n", "            second_token_ms=123.0,\n"),
    "datatypes/figures.py": (
        "_TABLE = (\n",
        '    Figure("second_token_ms", "second token", bounded=True, spans="to_first"),\n',
    ),
}


def test_a_field_a_measurement_and_a_row_reach_the_console_html_csv_and_the_slo(simulator, tmp_path):
    package = shutil.copytree(Path(llm_users.__file__).parent, tmp_path / "llm_users")
    for name, (line, added) in EDITS.items():
        source = (package / name).read_text("utf-8")
        assert source.count(line) == 1, name
        (package / name).write_text(source.replace(line, line + added), "utf-8")

    def command(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "100"}
        words = [sys.executable, "-m", "llm_users", *words]
        return subprocess.run(
            words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )

    settings = ["tokenizer=words", "workload.output_tokens=3", "load.requests=2", "slo.second_token_ms=100"]
    url = simulator("--ttft-ms", 5, "--tpot-ms", 1).url
    run = command(
        "run", "--url", url, "--out", "out", "--allow-untrusted", *(f"--set={each}" for each in settings)
    )
    assert run.returncode == 1, run.stderr
    assert "second token, ms" in run.stdout and "2 had second token over 100 ms" in run.stdout
    assert json.loads((tmp_path / "out/summary.json").read_text())["metrics"]["second_token_ms"]["p50"] == 123
    assert '"title":"Second token"' in (tmp_path / "out/report.html").read_text("utf-8")
    assert (
        next(csv.DictReader(command("report", "out", "--csv").stdout.splitlines()))["second_token_ms_p50"]
        == "123.0"
    )
