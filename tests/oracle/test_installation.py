"""Installed outside the checkout, gpuplan has all of its files."""

import subprocess
import sys
from pathlib import Path

import pytest

import gpuplan

REPOSITORY_ROOT = Path(gpuplan.__file__).parent.parent


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


@pytest.mark.usefixtures("calibrated_cache")
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_generates_text(tmp_path, install_method):
    source = f"git+{REPOSITORY_ROOT.as_uri()}"
    if install_method == "wheel":
        run_pip("wheel", "--wheel-dir", tmp_path, REPOSITORY_ROOT)
        (source,) = tmp_path.glob("*.whl")
    run_pip("install", "--target", tmp_path / "site", source)
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r}); import planner, gpuplan.cli;"
        "assert 'site' in planner.__path__[0].split('/'); gpuplan.cli.main()"
    )
    run_arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "What is the capital of France?", "--temp", "0"]
    result = subprocess.run(
        [sys.executable, "-c", script, "run", *run_arguments], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "Paris" in result.stdout
    assert "NumPy" not in result.stderr
