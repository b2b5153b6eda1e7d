"""The launcher, given the commands that cluster managers give it. `java` only reports here."""

import contextlib
import json
import shutil
import subprocess
import sys
from urllib.parse import urlencode

import pytest
from harness import ROOT, environment, run, unguarded

from spark_gpu_bind.cli import conf
from spark_gpu_bind.cli.doctor import properties
from spark_gpu_bind.devices.rapids_pool import SHARING_VARIABLE
from spark_gpu_bind.driver.jvm_masking import (
    DRIVER_OPTIONS_SETTING,
    PLUGINS_SETTING,
    PYTHON_SETTING,
)
from spark_gpu_bind.jvm.launcher import JAR, LAUNCHER, REFUSAL, USERS_JAVA_HOME
from spark_gpu_bind.testing import SimulatedMachine
from spark_gpu_bind.testing.cluster import discovery_script

STANDALONE = "org.apache.spark.executor.CoarseGrainedExecutorBackend"
YARN = "org.apache.spark.executor.YarnCoarseGrainedExecutorBackend"
POD = "org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend"
MASK = "CUDA_VISIBLE_DEVICES"
REPORTING_JAVA = f"""#!{sys.executable} -S
import json, os, sys
given = json.load(open(sys.argv[-1])) if "--resourcesFile" in sys.argv else []
addresses = {{entry["id"]["resourceName"]: entry["addresses"] for entry in given}}
print(json.dumps({{**os.environ, "arguments": sys.argv[1:], "addresses": addresses}}), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def launch(machine, tmp_path):
    """Starts an executor that lives until the test ends, and returns what its JVM saw."""
    java = tmp_path / "jdk/bin/java"
    java.parent.mkdir(parents=True)
    java.write_text(REPORTING_JAVA)
    java.chmod(0o700)
    with contextlib.ExitStack() as running:

        def launch(*arguments, requests=(), on=machine, launcher=LAUNCHER, **variables):
            variables = {
                "JAVA_HOME": str(launcher),
                USERS_JAVA_HOME: str(tmp_path / "jdk"),
                "_SPARK_GPU_BIND_PYTHON": sys.executable,
                "_SPARK_GPU_BIND_REQUESTS": urlencode(requests),
                "SPARK_GPU_BIND_WAIT_SECONDS": "0.2",
            } | variables
            process = subprocess.Popen(
                unguarded([f"{launcher}/bin/java", *arguments], variables),
                env=environment(on, **variables),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=tmp_path,
            )
            running.enter_context(process)
            return json.loads(process.stdout.readline()) | {"process": process}

        yield launch


def given(folder, **addresses):
    entries = [
        {"id": {"componentName": "spark.executor", "resourceName": name}, "addresses": listed}
        for name, listed in addresses.items()
    ]
    (folder / "resources.json").write_text(json.dumps(entries))
    return STANDALONE, "--executor-id", "0", "--resourcesFile", folder / "resources.json"


def test_a_workers_addresses_become_positions_in_the_mask(launch, machine, tmp_path):
    saw = launch("-Xmx1g", *given(tmp_path, gpu=["3", machine.uuids[1]], fpga=["7"]))
    assert saw[MASK] == f"{machine.uuids[3]},{machine.uuids[1]}"
    assert saw["addresses"] == {"gpu": ["0", "1"], "fpga": ["7"]}
    assert saw["arguments"][1:5] == ["-Xmx1g", STANDALONE, "--executor-id", "0"]
    assert saw["JAVA_HOME"] == str(tmp_path / "jdk") and REFUSAL not in saw
    assert machine.ledger() == []


@pytest.mark.parametrize("main_class", [STANDALONE, YARN, POD])
def test_an_executor_that_asks_for_no_gpu_sees_none(launch, main_class):
    saw = launch(main_class)
    assert saw[MASK] == "" and REFUSAL not in saw


def test_other_uses_of_java_pass_through(launch, tmp_path):
    path = f"{LAUNCHER}/bin:{tmp_path}/jdk/bin:/usr/bin:/bin"
    saw = launch("-cp", "a b", "Tool", PATH=path, **{USERS_JAVA_HOME: ""})
    assert saw["arguments"] == ["-cp", "a b", "Tool"] and MASK not in saw


def test_yarn_executors_lease_apart_and_free_their_gpus_when_killed(launch, machine, tmp_path):
    script = discovery_script(tmp_path, ["1", "2", "3"])
    one, two = ({"gpu.amount": n, "gpu.discoveryScript": f"./{script.name}"} for n in (1, 2))
    first = launch(YARN, requests=two)
    assert "others held too many" in launch(YARN, requests=two)[REFUSAL]
    second = launch(YARN, requests=one)  # the refused one kept nothing
    assert f"{first[MASK]},{second[MASK]}".split(",") == machine.uuids[1:]
    assert (first["addresses"], second["addresses"]) == ({"gpu": ["0", "1"]}, {"gpu": ["0"]})
    first["process"].kill()
    first["process"].wait()
    assert launch(YARN, requests=two)[MASK] == first[MASK]


@pytest.mark.parametrize("main_class", [YARN, POD])
def test_an_isolated_container_keeps_its_gpu(launch, tmp_path, main_class):
    host = SimulatedMachine(tmp_path / "host", 3, faults={0: "fenced", 1: "fenced"})
    saw = launch(main_class, requests={"gpu.amount": 1}, on=host)
    assert (saw[MASK], saw["addresses"]) == (host.uuids[2], {"gpu": ["0"]})


@pytest.mark.parametrize(
    ("arguments", "requests", "variables", "message"),
    [
        ({"gpu": ["9"]}, {}, {}, "no such GPU"),
        ({"gpu": ["1", "01"]}, {}, {}, "both mean"),
        ({"gpu": ["0"]}, {}, {MASK: "1,0"}, "ambiguous"),
        ({"gpu": ["0"]}, {}, {"SPARK_GPU_BIND_MOD": "x"}, "not a setting"),
        ([POD], {}, {}, "sees 4"),
        ([YARN], {"gpu.amount": 5}, {}, "discovery finds 4"),
        ([YARN], {"gpu.discoveryScript": "./absent"}, {}, "did not run"),
        ([YARN], {"gpu.discoveryScript": "/bin/true"}, {}, "discovery printed"),
        ([YARN, "--resourceProfileId", "1"], {"gpu.amount": 5}, {}, "discovery finds 4"),
    ],
)
def test_a_refused_executor_sees_no_gpu_and_can_still_register(
    launch, tmp_path, arguments, requests, variables, message
):
    arguments = given(tmp_path, **arguments) if isinstance(arguments, dict) else arguments
    saw = launch(*arguments, requests={"gpu.amount": 1} | requests, **variables)
    assert message in saw[REFUSAL] and saw[MASK] == "" and saw["addresses"]["gpu"]


def test_yarn_executors_of_another_profile_lease_or_keep_their_gpus(launch, machine, tmp_path):
    other, one = (YARN, "--resourceProfileId", "1"), {"gpu.amount": 1}
    assert [launch(*other, requests=one)[MASK] for _ in "ab"] == machine.uuids[:2]
    assert "--no-jvm" in launch(*other)[REFUSAL]
    host = SimulatedMachine(tmp_path / "host", 3, faults={0: "fenced"})
    assert launch(*other, requests=one, on=host)[MASK] == ",".join(host.uuids[1:])


def test_an_exclusive_gpu_cannot_serve_both_spark_rapids_and_python(launch, tmp_path):
    host, arguments = (
        SimulatedMachine(tmp_path / "host", 1, exclusive=True),
        given(tmp_path, gpu=["0"]),
    )
    assert REFUSAL not in launch(*arguments, on=host)
    assert REFUSAL not in launch(*arguments, **{SHARING_VARIABLE: "true"})
    assert "-c DEFAULT" in launch(*arguments, on=host, **{SHARING_VARIABLE: "true"})[REFUSAL]


def test_a_jvm_gets_one_mig_instance(launch, tmp_path):
    host = SimulatedMachine(tmp_path / "host", 1, mig={0: 2})
    instances = host.mig_uuids[0]
    assert launch(*given(tmp_path, gpu=instances[1:]), on=host)[MASK] == instances[1]
    assert "only one MIG" in launch(*given(tmp_path, gpu=instances), on=host)[REFUSAL]


def test_a_packed_environment_launches_with_its_own_python(launch, machine, tmp_path):
    import pynvml

    library = tmp_path / "my env/lib/python3/site-packages"
    shutil.copytree(ROOT / "spark_gpu_bind", library / "spark_gpu_bind")
    shutil.copy(pynvml.__file__, library)
    (tmp_path / "my env/bin").mkdir()
    (tmp_path / "my env/bin/python3").symlink_to(sys._base_executable)
    saw = launch(
        *given(tmp_path, gpu=["2"]),
        launcher="./my env/lib/python3/site-packages/spark_gpu_bind/jvm/home",
        _SPARK_GPU_BIND_PYTHON="/only/on/the/driver",
    )
    assert saw[MASK] == machine.uuids[2] and str(library) in saw["arguments"][0]


@pytest.mark.parametrize(
    ("change", "level", "message"),
    [
        ({}, "ok", "Nothing in the file"),
        (
            {"spark.executor.resource.gpu.amount": "2", "spark.executor.cores": "2"},
            "warning",
            "sees its 2 GPUs",
        ),
        ({DRIVER_OPTIONS_SETTING: "-ea"}, "error", "cannot load the plugin"),
        ({PLUGINS_SETTING: "", "spark.jars": "xgboost4j-spark-gpu.jar"}, "warning", "not masked"),
        ({PLUGINS_SETTING: "", "spark.gpuBind.jvm": "false"}, "warning", "would share"),
    ],
)
def test_doctor_advises_on_jvms(change, level, message):
    paths = conf.Paths("python3", "spark-gpu-bind-python", str(ROOT / "conf/discover-gpus.sh"))
    settings = properties.parse(conf.render("yarn", "client", 1, paths, jvm=True))
    (finding,) = properties.examine(settings | change)
    assert finding.level == level and message in finding.message


def test_paths_survive_the_properties_file():
    text = conf.render(
        "yarn", "cluster", 1, conf.Paths("/a=b:c/café", "", "", launcher="/my env"), True
    )
    settings = properties.parse(text)
    assert settings[PYTHON_SETTING] == "/a=b:c/café"
    assert settings[DRIVER_OPTIONS_SETTING] == '"-javaagent:/my env/plugin.jar"'


def test_the_jar_is_built_from_the_sources(tmp_path):
    run([sys.executable, ROOT / "scripts/build-plugin.py", tmp_path / "plugin.jar"])
    assert (tmp_path / "plugin.jar").read_bytes() == JAR.read_bytes(), "Run that script."
