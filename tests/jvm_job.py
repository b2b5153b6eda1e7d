"""Builds tests/jvm/job, a Spark job whose native threads open GPUs, and tests/jvm/rapids."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pyspark

SOURCES = Path(__file__).parent / "jvm/job"
RAPIDS = SOURCES.with_name("rapids") / "SQLPlugin.java"


def build(folder):
    """The jar and its main class. Touch.java describes the arguments; it prints one JSON line."""
    classes, jar = Path(folder, "touch-classes"), Path(folder, "touch.jar")
    classes.mkdir()
    include = Path(shutil.which("javac")).resolve().parent.parent / "include"
    spark = Path(pyspark.__file__).with_name("jars") / "*"
    native = [f"-I{include}", f"-I{include}/linux", "-o", classes / "libtouch.so", "-ldl"]
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", SOURCES / "touch.c", *native], check=True)
    quick = ["-proc:none", "-J-XX:TieredStopAtLevel=1"]
    subprocess.run(
        ["javac", *quick, "-cp", spark, "-d", classes, SOURCES / "Touch.java", RAPIDS], check=True
    )
    with zipfile.ZipFile(jar, "w") as archive:
        for path in classes.rglob("*.*"):
            archive.write(path, path.relative_to(classes))
    return jar, "Touch"
