"""Servers and jars from public registries, fetched once into the user's cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "spark-gpu-bind-tests")
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_CENTRAL = "https://repo.maven.apache.org/maven2"
_POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>tests</groupId><artifactId>jars</artifactId><version>1</version>
<dependencies>{}</dependencies></project>"""
_DEPENDENCY = """<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>
<exclusions>{}</exclusions></dependency>"""
_EXCLUSION = "<exclusion><groupId>{}</groupId><artifactId>{}</artifactId></exclusion>"


def _fetched(name, wanted, fetch):
    folder = CACHE / f"{name}-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            fetch(folder)
            (folder / "complete").touch()
    return folder


def maven_jars(*coordinates, without=()):
    """The jars of each "group:artifact:version", and of all that they need.

    `without` leaves out dependencies, as "group:artifact". Either part can be "*".
    """

    def fetch(folder):
        exclusions = "".join(_EXCLUSION.format(*name.split(":")) for name in without)
        needs = "".join(_DEPENDENCY.format(*name.split(":"), exclusions) for name in coordinates)
        folder.mkdir()
        (folder / "pom.xml").write_text(_POM.format(needs))
        options = ["-DincludeScope=runtime", f"-DoutputDirectory={folder}"]
        subprocess.run(["mvn", "--batch-mode", "--quiet", _COPY, *options], cwd=folder, check=True)

    def fetch_alone(folder):  # Maven would want a parent POM that spark-rapids does not publish
        folder.mkdir()
        for group, artifact, version in (name.split(":") for name in coordinates):
            jar = f"{artifact}-{version}.jar"
            url = f"{_CENTRAL}/{group.replace('.', '/')}/{artifact}/{version}/{jar}"
            urllib.request.urlretrieve(url, folder / jar)

    way = fetch_alone if "*:*" in without else fetch
    return sorted(_fetched("maven", (coordinates, tuple(without)), way).glob("*.jar"))


def delta_jars():
    without = ["org.apache.hadoop:*", "io.unitycatalog:*"]
    jars = maven_jars("io.delta:delta-spark_4.3_2.13:4.5.0", without=without)
    return [jar for jar in jars if jar.name.startswith("delta-")]  # Spark has the rest


def conda_programs(*packages):
    """The folder with the programs of conda-forge's packages, each given as "name=version"."""

    def fetch(folder):
        source = ["--override-channels", "--channel", "conda-forge"]
        command = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder, *source]
        subprocess.run([*command, *packages], check=True)

    return _fetched("conda", packages, fetch) / "bin"


def python_packages(*requirements):
    """A folder for PYTHONPATH with these packages alone. Installed, they would change other tests."""

    def fetch(folder):
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", folder, *requirements], check=True)

    return _fetched("python", (sys.version_info[:2], requirements), fetch)


def debian_programs(package):
    """The folder with a Debian package's programs. It is only unpacked, so no service starts."""

    def fetch(folder):
        folder.mkdir()
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
        subprocess.run(["dpkg", "--extract", *folder.glob("*.deb"), folder], check=True)

    return _fetched("debian", package, fetch) / "usr/bin"
