"""The package as pip builds it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import command, scores
from tests.tiny_pretrained import save_classifier_run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def test_a_wheel_installed_elsewhere_runs_a_job(job, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "raybatch", source / "raybatch")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--use-pep517"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", site, source], check=True
    )

    def modules(package):
        return {path.relative_to(package) for path in package.rglob("*.py")}

    assert modules(site / "raybatch") == modules(ROOT / "raybatch")
    job["classifier"] = save_classifier_run(tmp_path / "classifier")
    job["scores"] = ["ood", "meta_confidence"]
    script = [site / "bin" / "raybatch", *command(job)[3:]]
    subprocess.run(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert scores(job["output"])["meta_confidence"].null_count == 0
    assert Path(job["output"], "report.html").is_file()
