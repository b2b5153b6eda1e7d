"""Java sources as a jar, by Janino, which ships with Spark: no JDK is needed.

Janino takes plain Java, without lambdas, and ignores generics.
"""

import atexit
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.spark.driver_jvm import installed_jars
from spark_gpu_bind.spark.java import java_program

Compile = Callable[[list[Path], Path], None]  # the sources, and a folder for their classes


def classes_of(names: Sequence[str], compile: Compile) -> Path:
    """Compile the sources in these folders of this package. The result lasts until Python exits."""
    folder = _scratch()
    for name in names:
        for source in (resources.files(__package__) / name).iterdir():  # which may be in an archive
            (folder / source.name).write_bytes(source.read_bytes())
    compile(sorted(folder.glob("*.java")), folder / "classes")
    return folder / "classes"


def build_jar(classes: Sequence[Path]) -> Path:
    (together := _scratch() / "classes").mkdir()
    for folder in classes:
        shutil.copytree(folder, together, dirs_exist_ok=True)
    archive = Path(shutil.make_archive(str(together), "zip", together))
    return archive.rename(together.with_name(f"{together.parent.name}.jar"))


def _scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="spark-gpu-bind-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def in_new_jvm(sources: list[Path], classes: Path) -> None:
    """Compile against the jars of this process's Spark installation."""
    jars = os.pathsep.join(map(str, installed_jars()))
    java = [java_program(), "-XX:TieredStopAtLevel=1"]
    janino = ["-cp", jars, "org.codehaus.commons.compiler.samples.CompilerDemo"]
    options = ["-d", str(classes), "-classpath", jars, *map(str, sources)]
    done = subprocess.run([*java, *janino, *options], capture_output=True, text=True)
    if done.returncode:
        raise GpuBindError(f"Java did not compile: {(done.stdout + done.stderr).strip()[:500]}")
