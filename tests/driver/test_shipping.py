import zipfile

from harness import ROOT, python

from spark_gpu_bind.driver.shipping import package_archive, shipping_settings


def test_the_archive_holds_every_file_of_the_package():
    files = [p for p in (ROOT / "spark_gpu_bind").rglob("*") if "__pycache__" not in p.parts]
    expected = {str(path.relative_to(ROOT)) for path in files if path.is_file()}
    assert set(zipfile.ZipFile(package_archive()).namelist()) == expected | {"pynvml.py"}
    assert "spark_gpu_bind/testing/native/cuda.c" in expected


def test_a_driver_that_has_the_package_as_a_zip_file_ships_the_same():
    code = f"""
        import sys, zipfile
        sys.path.insert(0, {str(package_archive())!r})
        from spark_gpu_bind.driver import shipping
        assert ".zip/" in shipping.__file__
        print(*zipfile.ZipFile(shipping.package_archive()).namelist())
    """
    assert set(python(code).stdout.split()) == set(zipfile.ZipFile(package_archive()).namelist())


def test_yarn_gets_it_as_a_spark_file_beside_the_users_own():
    given = {"spark.master": "yarn", "spark.files": "a", "spark.executorEnv.PYTHONPATH": "/b"}
    assert shipping_settings(given, in_process=False) == {
        "spark.files": f"a,{package_archive().as_uri()}",
        "spark.executorEnv.PYTHONPATH": "/b:spark_gpu_bind.zip",
    }


def test_scripts_stay_executable():
    entry = zipfile.ZipFile(package_archive()).getinfo("spark_gpu_bind/cli/discover-gpus.sh")
    assert entry.external_attr >> 16 == 0o100755
