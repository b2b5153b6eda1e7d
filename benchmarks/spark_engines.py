"""This package, as an engine of models.py."""

import contextlib


@contextlib.contextmanager
def cluster(task_share, device, cores, conf):
    from spark_gpu_bind.devices.inventory import read_inventory
    from spark_gpu_bind.testing import embedded_cluster, simulated_cluster

    conf = {"spark.driver.extraJavaOptions": None, "spark.executor.extraJavaOptions": None} | conf
    options = {"cores": cores, "memory_mb": 1500 * cores, "conf": conf}
    options["task_gpus"] = 1 if task_share == "whole" else 1 / cores
    if device == "cpu":
        with simulated_cluster(1, **options) as simulated:
            yield simulated.spark
    else:
        with embedded_cluster([str(read_inventory().cards[0].index)], **options) as spark:
            yield spark


def on_spark(task_share, setup):
    from pyspark.sql import functions as F

    score = None

    def job(folder):
        nonlocal score
        score = score or _scorer(setup)
        results = score("x") if setup.work.kind == "recordings" else score("x")[0]
        return spark.read.parquet(folder).select(F.col("id"), results.alias("y")).toArrow()

    # By default Spark reads 4,096 rows at once, which is gigabytes of large files.
    conf = {"spark.sql.parquet.columnarReaderBatchSize": setup.work.group_rows}
    with cluster(task_share, setup.device, setup.cores, conf | setup.spark_conf) as spark:
        yield job


def _scorer(setup):
    import spark_gpu_bind as sgb

    work, returns = setup.work, "array<float>"
    if work.kind == "photos":
        inputs = {"prepare": sgb.Images(resize=work.code.RESIZE, crop=work.code.CROP)}
    elif work.kind == "texts":
        inputs = {"prepare": work.code.prepare, "group_by_length": True}
    else:
        inputs, returns = (
            {"split": work.code.windows, "prepare": work.code.prepare, "ragged": True},
            "float",
        )
    return sgb.predict_udf(
        setup.load, returns, shared=True, batch_size=work.batch, device=setup.device, **inputs
    )
