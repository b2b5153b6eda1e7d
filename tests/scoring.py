"""One task's scoring, on the CPU and mostly without Spark."""

import time
import uuid

import pyarrow as pa
from pyspark import cloudpickle

import spark_gpu_bind as sgb
from spark_gpu_bind.inference.arguments import ColumnShapes
from spark_gpu_bind.inference.counters import Counters
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.loop import Loop
from spark_gpu_bind.inference.model import LocalRunner
from spark_gpu_bind.inference.pace import Pace
from spark_gpu_bind.inference.pieces import PieceForm
from spark_gpu_bind.inference.preparation import Preparation
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.inference.splitting import Split
from spark_gpu_bind.inference.user_model import UserModel

LONG = pa.int64()


def sealed(function):
    return Sealed(None, cloudpickle.dumps(function))


def scorer(
    load,
    size=None,
    *,
    prepare=None,
    returns=LONG,
    shapes=None,
    ragged=False,
    format="numpy",
    preparers=2,
    pace=None,
    split=None,
    splitters=2,
    group=False,
    **policy,
):
    preparation = prepare and Preparation(sealed(prepare), preparers, group)
    form = PieceForm(ragged, format == "torch" and not prepare, need_length=group)
    columns, key = ColumnShapes(shapes, ragged), uuid.uuid4().hex
    return UserModel(
        load,
        returns,
        format,
        size,
        columns,
        key,
        ["text"],
        BadRows(**policy),
        preparation,
        pace=pace or Pace(),
        split=split and Split(sealed(split), splitters, form),
        group_by_length=group,
    )


def task(scorer, batches, on_gpu=False):
    source = ([batch if isinstance(batch, pa.Array) else pa.array(batch)] for batch in batches)
    results = Loop(scorer, LocalRunner(scorer, on_gpu, False), Counters()).score(source)
    return (row for batch in results for row in batch.to_pylist())


def scored(model, values, batch_size=None, **options):
    return list(task(scorer(lambda _: model, batch_size, **options), [values]))


def assert_first_result_is_not_held_back(spark, folder, **options):
    def model(ids):
        if ids[0] > 0:  # Spark ends the task once it has its row
            time.sleep(40)
            (folder / "waited in vain").touch()
        return ids

    score = sgb.predict_udf(lambda _: model, "long", "numpy", batch_size=2, device="cpu", **options)
    assert spark.range(0, 4, 1, 1).select(score("id").alias("y")).where("y = 1").take(1) == [(1,)]
    assert not any(folder.iterdir())
