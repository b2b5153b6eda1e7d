"""Python environments as users deliver them to a cluster."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from harness import ROOT, run


def without_the_package(folder):
    """An environment that borrows the tests' large libraries, and cannot import the package."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    borrowed = sysconfig.get_path("purelib")
    (site / "libraries.pth").write_text(f"import sys; sys.path.append({borrowed!r})")
    assert run([folder / "bin/python", "-Ic", "import spark_gpu_bind"], check=False).returncode
    return folder


def packed(folder):
    """The package, installed by pip and packed by venv-pack. Only the archive remains."""
    source, environment = folder / "source", without_the_package(folder / "environment")
    shutil.copytree(
        ROOT / "spark_gpu_bind",
        source / "spark_gpu_bind",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install"]
    run([*install, "--no-deps", "--ignore-installed", source, "venv-pack==0.2.0"])
    archive = Path(folder, "environment.tar.gz")
    run([environment / "bin/venv-pack", "--prefix", environment, "--output", archive])
    shutil.rmtree(environment)
    return archive
