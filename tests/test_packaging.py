"""The package works outside the checkout, installed from a built wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.faults import CHECKOUT

USE = """
import importlib.metadata, json, sys
import resilient_loader

imported = sorted(sys.modules)
batches = [batch.tolist() for batch in resilient_loader.DataLoader(range(6), batch_size=3, num_workers=2)]
requires = importlib.metadata.requires("resilient-loader")
print(json.dumps({"file": resilient_loader.__file__, "imported": imported, "batches": batches, "requires": requires}))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.suffix in (".py", ".typed")}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree as it is now, since a build litters the folder that it runs in."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("resilient_loader", "tests", "examples"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy the working tree"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    target, elsewhere = tmp_path_factory.mktemp("target"), tmp_path_factory.mktemp("elsewhere")
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":  # by way of a source distribution, as a release is built
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", elsewhere, repository)
        (source,) = elsewhere.glob("*.whl")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, source, cwd=elsewhere)
    report = run(sys.executable, "-c", USE, cwd=elsewhere, env={**os.environ, "PYTHONPATH": str(target)})
    return {**json.loads(report), "target": target}


@pytest.mark.slow
def test_installed_copy_loads_batches(installed):
    assert Path(installed["file"]).is_relative_to(installed["target"])
    assert installed["batches"] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.slow
def test_every_module_and_py_typed_are_installed_and_nothing_else(installed, repository):
    package = installed["target"] / "resilient_loader"
    assert (package / "py.typed").exists()
    assert files_in(package) == files_in(repository / "resilient_loader")
    assert [path.name for path in package.parent.iterdir() if path.suffix != ".dist-info"] == ["resilient_loader"]


@pytest.mark.slow
def test_importing_the_package_imports_no_client_and_no_framework(installed):
    unwanted = {"boto3", "botocore", "urllib3", "requests", "httpx", "accelerate", "lightning", "torchdata"}
    assert unwanted.isdisjoint(installed["imported"])


@pytest.mark.slow
def test_dependencies_have_no_upper_pins(installed):
    required = [line for line in installed["requires"] if "extra" not in line]
    assert "torch>=2.6" in required
    assert not [line for line in required if any(pin in line for pin in ("<", "==", "~="))]
