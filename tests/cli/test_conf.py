import json
import os
import shutil
import sys

import pytest
from harness import COMMAND, ROOT, run

from spark_gpu_bind.cli import conf
from spark_gpu_bind.cli.doctor import properties
from spark_gpu_bind.cli.main import main
from spark_gpu_bind.driver.jvm_masking import masks_jvms
from spark_gpu_bind.errors import SettingError

SHIPPED = sorted((ROOT / "conf").glob("*.conf"))
SCRIPT = "spark.executor.resource.gpu.discoveryScript"
RAPIDS, FRACTION = (
    "spark.plugins com.nvidia.spark.SQLPlugin",
    "spark.rapids.memory.gpu.allocFraction",
)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_conf_files_are_what_the_command_prints_and_are_healthy(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    platform, _, mode = path.stem.partition("-")
    assert path.read_text() == conf.render(platform, mode or "client", 1, conf.PORTABLE)
    assert all(f.level != "error" for f in properties.examine(properties.read(path)))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_the_choice_of_the_executors_python_is_left_to_the_platform(path):
    chosen = [key for key in properties.read(path) if key.lower().endswith("python")]
    assert chosen == ["spark.pyspark.driver.python"]


@pytest.mark.parametrize("platform", ["standalone", "yarn", "kubernetes"])
def test_conf_for_several_gpus_leaves_none_idle(platform, capsys):
    conf.main(platform, "client", 4)
    printed = properties.parse(capsys.readouterr().out)
    master = {"spark.master": "k8s://m"} if platform == "kubernetes" else {}
    assert [f for f in properties.examine(printed | master) if f.level == "error"] == []
    assert not [f for f in properties.examine(printed | master) if "idle" in f.message]
    assert printed.get("spark.executor.cores", "4") == "4"


@pytest.mark.parametrize(("platform", "owner"), [(" Standalone", "worker"), ("YARN", "executor")])
def test_conf_prints_this_installations_paths(platform, owner):
    printed = properties.parse(run([*COMMAND, "conf", platform, "--gpus", 4]).stdout)
    assert printed["spark.executor.resource.gpu.amount"] == "4"
    for key in ("spark.pyspark.driver.python", f"spark.{owner}.resource.gpu.discoveryScript"):
        assert os.path.isabs(printed[key]) and os.access(printed[key], os.X_OK)


def test_odd_paths_stay_as_they_are():
    odd = "/opt/a b\\new/{café}"
    printed = properties.parse(conf.render("yarn", "client", 1, conf.Paths(odd, odd, odd)))
    assert printed[SCRIPT] == printed["spark.pyspark.driver.python"] == odd


@pytest.mark.parametrize("name", ["yarn.conf", "yarn-cluster.conf"])
def test_yarn_gets_a_discovery_script_that_finds_a_packed_environment(name, machine, tmp_path):
    given, packed = properties.read(ROOT / "conf" / name), tmp_path / "any name/bin"
    shutil.copy(ROOT / given["spark.yarn.dist.files"], tmp_path)
    packed.mkdir(parents=True)
    shutil.copy(conf.installed_command("spark-gpu-bind"), packed)
    (packed / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (packed / "python").chmod(0o700)
    done = run(["env", "-C", tmp_path, given[SCRIPT]], machine, PATH="/usr/bin:/bin")
    assert json.loads(done.stdout)["addresses"] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\\", "\\\n"])
@pytest.mark.parametrize("variable", ["SPARK_HOME", "SPARK_CONF_DIR"])
def test_the_sites_settings_are_kept(tmp_path, monkeypatch, capsys, variable, ending):
    site = tmp_path / "conf/spark-defaults.conf"
    site.parent.mkdir()
    site.write_text(
        f"spark.task.resource.gpu.amount=2\r\nspark.pyspark.python /é/python\nspark.authenticate true{ending}"
    )
    monkeypatch.delenv("SPARK_CONF_DIR", raising=False)
    monkeypatch.setenv(variable, str(tmp_path if variable == "SPARK_HOME" else site.parent))
    conf.main("yarn", "client", 1)
    ours = properties.parse(capsys.readouterr().out)
    conf.main("yarn", "client", 1, with_defaults="")
    printed, warned = capsys.readouterr()
    kept = {"spark.authenticate": "true", "spark.pyspark.python": "/é/python"}
    assert properties.parse(printed) == kept | ours
    assert warned.endswith(": spark.task.resource.gpu.amount\n")


def test_missing_defaults_are_an_error_and_not_an_empty_site(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("SPARK_CONF_DIR", raising=False)
    monkeypatch.delenv("SPARK_HOME", raising=False)
    with pytest.raises(SettingError, match="--with-defaults FILE"):
        conf.main("yarn", "client", 1, with_defaults="")
    with pytest.raises(SettingError, match="Cannot read"):
        conf.main("yarn", "client", 1, with_defaults=str(tmp_path / "absent"))
    assert capsys.readouterr().out == ""


@pytest.fixture
def settings_of(capsys):
    def printed(*arguments):
        assert main(["conf", *map(str, arguments)]) == 0
        return properties.parse(capsys.readouterr().out)

    return printed


def test_lists_that_the_site_sets_too_are_joined(tmp_path, settings_of):
    options = ["yarn", "--jvm", "--archive", "hdfs:///env.tar.gz"]
    site = {
        "spark.yarn.dist.files": ("hive-site.xml", ","),
        "spark.yarn.dist.archives": ("a.zip#a", ","),
        "spark.plugins.defaultList": ("com.example.Metrics", ","),
        "spark.driver.defaultJavaOptions": ("-Dmessage='a b'", " "),
    }
    (file := tmp_path / "site").write_text("".join(f"{k} {v}\n" for k, (v, _) in site.items()))
    ours, both = settings_of(*options), run([*COMMAND, "conf", *options, "--with-defaults", file])
    joined = {key: ours[key] + between + value for key, (value, between) in site.items()}
    assert properties.parse(both.stdout) == ours | joined and both.stderr == ""
    file.write_text(both.stdout)
    assert settings_of(*options, "--with-defaults", file) == ours | joined


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_with_an_archive_the_nodes_need_nothing_installed(mode, settings_of):
    given = settings_of("yarn", "--deploy-mode", mode, "--archive", " env.tar.gz#environment")
    assert given["spark.yarn.dist.archives"] == f"{os.getcwd()}/env.tar.gz#environment"
    assert given["spark.pyspark.python"] == "./environment/bin/python"
    assert os.path.isabs(given["spark.pyspark.driver.python"]) == (mode == "client")
    shipped = ROOT / given["spark.yarn.dist.files"]
    assert given[SCRIPT] == f"./{shipped.name}"
    assert shipped.read_text() == (ROOT / "conf/discover-gpus.sh").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["yarn", "--archive", "env"], "Give one .tar.gz"),
        (["yarn", "--archive", "env.tgz#other"], "with no #name"),
        (["kubernetes", "--archive", "env.tgz"], "is for yarn"),
        (["standalone", "--deploy-mode", "cluster"], "client mode only"),
        (["local", "--deploy-mode", "cluster", "--jvm"], "client mode only"),
        (["yarn", "--gpus", "2", "--rapids-share", "0.5"], "exactly one GPU"),
        (["yarn", "--rapids-share", "50"], "such as 0.3 for 30%"),
        (["yarn", "--rapids-share", ""], "is empty"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(arguments, message, capsys):
    status, (printed, said) = main(["conf", *arguments]), capsys.readouterr()
    assert (status, printed) == (1, "") and message in said


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    return tmp_path / "spark-defaults.conf"


@pytest.mark.parametrize("platform", ["standalone", "yarn", "kubernetes", "local"])
def test_a_sites_dynamic_allocation_stays_on(platform, site, settings_of):
    site.write_text("spark.dynamicAllocation.enabled true")
    both = settings_of(platform, "--with-defaults")
    assert both["spark.dynamicAllocation.enabled"] == "true"
    assert not [f for f in properties.examine(both) if "allocation" in f.message]


@pytest.mark.parametrize(
    ("arguments", "line", "masked", "driver_hidden"),
    [
        (["standalone"], "", False, False),
        (["yarn"], "", True, False),
        (["yarn", "--jvm"], "", True, True),
        (["yarn", "--no-jvm"], RAPIDS, False, False),
        (["yarn"], "spark.gpuBind.jvm OFF", False, False),
        (["standalone"], RAPIDS, True, True),
        (["standalone", "--rapids-share", "0.3"], "", True, True),
        (["kubernetes"], RAPIDS.replace("plugins", "plugins.defaultList"), True, True),
        (["standalone"], "spark.jars /opt/xgboost4j-spark-gpu_2.12-3.4.0.jar", True, True),
        (["standalone"], "spark.jars /opt/xgboost4j-spark_2.12-3.4.0.jar", False, False),
    ],
)
def test_jvms_are_masked_where_they_need_it(
    arguments, line, masked, driver_hidden, site, settings_of
):
    site.write_text(line)
    given = settings_of(*arguments)
    assert masks_jvms(given) == masked
    assert given.get("spark.driver.defaultJavaOptions", "").endswith(".jar") == driver_hidden


def test_spark_rapids_gets_its_share_and_doctor_names_it(site, settings_of):
    def said(settings, **options):
        return [
            (f.level, f.message)
            for f in properties.examine(settings, **options)
            if "rapids" in f.message
        ]

    plain = settings_of("standalone")
    assert (
        FRACTION not in plain
        and settings_of("standalone", "--rapids-share", " 30%")[FRACTION] == "0.3"
    )
    site.write_text(RAPIDS)
    both = settings_of("standalone", "--with-defaults")
    assert both[FRACTION] == settings_of("standalone")[FRACTION] == "0.5"
    assert said(both) == [("ok", "spark-rapids' pool takes 50% of each GPU's free memory.")]
    assert "exclusive-process" in said(both, exclusive=True)[1][1]
    assert "takes all of each GPU" in said(plain | properties.parse(RAPIDS))[-1][1]
    assert said(both | {FRACTION: "1"})[0][0] == "error"
    site.write_text(f"{RAPIDS}\n{FRACTION} 0.7")
    assert settings_of("standalone", "--with-defaults")[FRACTION] == "0.7"
