"""`predict_udf`: any model as a column function, loaded once for each worker and GPU."""

import inspect
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType, StructType

from spark_gpu_bind import settings
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data import formats
from spark_gpu_bind.data.columns import Columns, column
from spark_gpu_bind.data.images.spec import Images, placed
from spark_gpu_bind.driver.jobs import active_session
from spark_gpu_bind.driver.preflight import Cluster
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.inference.arguments import ColumnShapes
from spark_gpu_bind.inference.column_function import column_function, plain_name
from spark_gpu_bind.inference.failures import BadRows
from spark_gpu_bind.inference.head_start import head_start
from spark_gpu_bind.inference.image_inputs import ImagePreparation
from spark_gpu_bind.inference.loop import ERROR, RESULT
from spark_gpu_bind.inference.merging import rows_for_a_task
from spark_gpu_bind.inference.pace import Pace, checked_pace, is_async
from spark_gpu_bind.inference.pieces import PieceForm
from spark_gpu_bind.inference.preparation import MOST_PREPARERS, Preparation
from spark_gpu_bind.inference.sealed import Sealed
from spark_gpu_bind.inference.splitting import Split
from spark_gpu_bind.inference.user_model import ZONE, UserModel
from spark_gpu_bind.spark.arrow_types import arrow_type

_READ_BY_SPARK = ("func", "returnType", "evalType", "deterministic")  # in spark.udf.register


def predict_udf(
    load: Callable[[Device], object],
    returns: str | DataType,
    format: formats.Format | None = None,
    *,
    batch_size: int | None = None,
    shapes: Sequence[Sequence[int] | None] | None = None,
    device: str = "cuda",
    ragged: bool | Sequence[bool] = False,
    direct_read: bool = True,
    skip_nulls: bool = False,
    max_error_share: float | None = None,
    prepare: Callable[..., object] | Images | None = None,
    prepare_processes: int | None = None,
    shared: bool = False,
    each_row: bool = False,
    concurrency: int | None = None,
    timeout: float | None = None,
    merge_partitions: bool = True,
    name: str | None = None,
    split: Callable[..., Iterable[object]] | None = None,
    group_by_length: bool = False,
) -> "PredictUdf":
    """Make a column function that scores rows on each task's own GPU.

    Args:
        load: Gets the device, once for each worker and GPU, and returns the model: a callable
            that takes one batch of each column and returns one result for each row. It may yield
            the model instead, and clean up after that when the model is dropped. Both may be
            `async`.
        returns: The Spark type of a row's result, such as "array<float>". With `split`, that of
            a piece's.
        format: The library whose arrays the model takes. "numpy" arrays stay on the host. By
            default "torch", or "numpy" with `each_row`.
        batch_size: Rows for each call of the model. By default 10,000 rows, 256 with
            `prepare`, or 512 if the GPU decodes `Images`; and at most 64 MiB.
            It is halved whenever the GPU runs out of memory.
        shapes: For each column, a row's shape, to read flat arrays as tensors; or None.
        device: "cuda", or "cpu" to score without a GPU.
        ragged: Give array columns as lists of arrays, whose lengths may differ. True means all
            of them, and a sequence has a flag for each column. With `split`, True does so for
            arrays in pieces.
        direct_read: Let the model's process read rows from the executor's memory. If false, they
            go through Arrow, with the same results.
        skip_nulls: Give a null result, without calling the model, for a row with a null column.
        max_error_share: Where rows' errors are reported, the share of a partition's rows that may
            fail before the job does. By default half of them, or 10 rows if that is more.
        prepare: Gets some rows of each column, as NumPy arrays or lists, in a process that can see
            no GPU. It returns the model's input: an array or a list with an entry for each row, or
            a tuple or dictionary of them. For a column of image files, pass `Images`.
        prepare_processes: How many processes run `prepare` for each task, and how many `split`, up
            to 128. By default, the tasks that run together use all of the executor's cores.
        shared: Have one process for each GPU hold the model, for all of that GPU's tasks.
        each_row: Call the model with one row's values, for one result.
        concurrency: The calls in flight for one copy of the model, over all of its tasks, up to
            8,192. By default 64 for an async model with `each_row`, and otherwise 1. A model that
            is not async is called from that many threads.
        timeout: The seconds after which an async model's call is cancelled, and its row is bad.
        merge_partitions: Let a task score several small partitions, where the model would
            otherwise run dry at the end of each. False keeps Spark's partitions.
        name: What Spark's SQL page, the metrics and `scoring_counts` call this scorer: up to 64
            of A-Z, a-z, 0-9 and "_./-". By default, the name of `load`.
        split: Gets one row's values, in a process that can see no GPU, and yields its pieces.
            `prepare` and the model then get batches of pieces, from any rows, and a row's result
            is the array of its pieces' results.
        group_by_length: Batch rows or pieces of similar length, so that little of a batch is
            padding. The results keep their order.

    Returns:
        The function. Call it on columns, or register it for SQL.

    Raises:
        SettingError: An argument is not valid.
    """
    if not callable(load):
        raise SettingError("Pass predict_udf a function load(device) that returns the model.")
    on_gpu = settings.device_kind(device) == "cuda"
    pace = checked_pace(each_row, concurrency, timeout)
    if pace.each_row and batch_size is not None:
        raise SettingError(
            "With each_row, a call gets one row. Give `concurrency`, not batch_size."
        )
    if format is None:
        format = "numpy" if pace.each_row else "torch"
    format = formats.format_named(format)
    if format == "cupy" and not on_gpu:
        raise SettingError("format='cupy' needs a GPU. On the CPU, use 'numpy' or 'torch'.")
    if batch_size is not None:
        batch_size = settings.count("batch_size", batch_size)
    if isinstance(ragged, list | tuple):
        ragged = [settings.flag("ragged", each) for each in ragged]
    else:
        ragged = settings.flag("ragged", ragged)
    key, mapped = uuid.uuid4().hex, settings.flag("direct_read", direct_read)
    if max_error_share is not None:
        max_error_share = settings.share("max_error_share", max_error_share)
    bad_rows = BadRows(settings.flag("skip_nulls", skip_nulls), max_error_share)
    if prepare is not None and not (callable(prepare) or isinstance(prepare, Images)):
        raise SettingError(
            f"prepare is {prepare!r:.80}; pass a function of the columns, or Images."
        )
    if isinstance(prepare, Images):
        prepare = placed(prepare, on_gpu, format != "numpy" and not pace.each_row)
    if split is not None:
        _check_split(split, ragged)
    if prepare_processes is not None:
        prepare_processes = settings.count("prepare_processes", prepare_processes)
        if (prepare is None and split is None) or prepare_processes > MOST_PREPARERS:
            raise SettingError(
                f"prepare_processes is {prepare_processes}. Give it only beside `prepare` or "
                f"`split`, and at most {MOST_PREPARERS}."
            )
    if name is None:
        name = plain_name(str(getattr(load, "__name__", "")).strip("<>")) or "model"
    elif not (isinstance(name, str) and name and name == plain_name(name)):
        raise SettingError(f"name is {name!r:.80}; use 1 to 64 of A-Z, a-z, 0-9 and '_./-'.")
    shared = settings.flag("shared", shared)
    head_start(load, format, on_gpu, shared, isinstance(prepare, Images) and prepare.uses_gpu)
    return PredictUdf(
        Sealed(load), returns, format, batch_size, shapes, on_gpu, key, ragged, mapped, bad_rows,
        Sealed(prepare) if callable(prepare) else prepare, prepare_processes,
        shared, pace, settings.flag("merge_partitions", merge_partitions),
        name, None if split is None else Sealed(split),
        settings.flag("group_by_length", group_by_length),
    )  # fmt: skip


def _check_split(split: object, ragged: object) -> None:
    if not callable(split) or is_async(split) or inspect.isasyncgenfunction(split):
        raise SettingError(
            f"split is {split!r:.80}; pass a function that yields a row's pieces, and is not async."
        )
    if not isinstance(ragged, bool):
        raise SettingError("With split, `ragged` describes the pieces. Pass True or False.")


@dataclass(frozen=True)
class PredictUdf:
    """A model as a column function. `predict_udf` makes it, and describes its fields."""

    load: Sealed
    returns: str | DataType
    format: formats.Format
    batch_size: int | None
    shapes: Sequence[Sequence[int] | None] | None
    on_gpu: bool
    key: str
    ragged: bool | Sequence[bool] = False
    direct_read: bool = True
    bad_rows: BadRows = field(default_factory=BadRows)
    prepare: Sealed | Images | None = None
    prepare_processes: int | None = None
    shared: bool = False
    pace: Pace = field(default_factory=Pace)
    merge_partitions: bool = True
    name: str = "model"
    split: Sealed | None = None
    group_by_length: bool = False

    def __call__(self, *columns: str | Column) -> Column:
        """Score some columns.

        Args:
            columns: The model's arguments, by name or as expressions.

        Returns:
            The column of results.

        Raises:
            NoGpuError: Spark gives tasks no GPU.
            SettingError: `shapes` or `ragged` does not have an entry for each column.
        """
        titles = [c if isinstance(c, str) else f"number {n + 1}" for n, c in enumerate(columns)]
        return self._udf(active_session(), titles)(*columns)

    def with_column(
        self,
        frame: DataFrame,
        name: str,
        *columns: str,
        direct_read: bool = True,
        error_col: str | None = None,
    ) -> DataFrame:
        """Add the results to a DataFrame.

        Args:
            frame: The rows to score.
            name: The column for the results.
            columns: The model's arguments. Names are literal: "a.x" is one column.
            direct_read: False sends the rows through Arrow.
            error_col: A new column for errors. A row on which `prepare` or the model raises, or
                whose result does not fit its type, gets a null result and the message there.

        Returns:
            The frame, with the column added or replaced.

        Raises:
            DataError: A column is absent, or the name of `error_col` is taken.
            NoGpuError: Spark gives tasks no GPU.
        """
        known, mapped = Columns(frame), settings.flag("direct_read", direct_read)
        inputs = [column(known.find(given, "input").name) for given in columns]
        scorer = self if error_col is None else self.with_errors()
        scored = scorer._udf(frame.sparkSession, columns, mapped)(*inputs)
        if error_col is None:
            return frame.withColumn(name, scored)
        if not isinstance(error_col, str) or error_col in known or known.same(error_col, name):
            raise DataError(f"error_col is {error_col!r}. Give a name that no other column has.")
        both, scored = frame.withColumn(name, scored), column(name)  # so that there is one call
        return both.withColumns({name: scored[RESULT], error_col: scored[ERROR]})

    def with_errors(self) -> "PredictUdf":
        """Report rows' errors from a column function or from SQL, as `error_col` does.

        Returns:
            The same model as a function that gives a struct. Its fields are `result`, and `error`,
            which is null unless the row is bad.
        """
        return replace(self, bad_rows=replace(self.bad_rows, report=True))

    def register(self, spark: SparkSession, name: str) -> None:
        """Make the function callable from SQL, as `spark.udf.register(name, self)` does.

        Args:
            spark: The session whose SQL will call it.
            name: Its name there.

        Raises:
            NoGpuError: Spark gives tasks no GPU.
        """
        spark.udf.register(name, self._udf(spark, None))

    def asNondeterministic(self) -> Callable[..., Column]:
        """Return one of Spark's own UDFs, each of whose calls takes a sample of its own."""
        udf = self._udf(active_session(), None)
        assert hasattr(udf, "asNondeterministic")
        fresh: Callable[..., Column] = udf.asNondeterministic()
        return fresh

    def __getattr__(self, name: str) -> object:
        if name not in _READ_BY_SPARK:
            raise AttributeError(f"PredictUdf has no attribute {name!r}")
        return getattr(self._udf(active_session(), None), name)

    def _udf(
        self, spark: SparkSession, titles: Sequence[str] | None, mapped: bool = True
    ) -> Callable[..., Column]:
        """`titles` name the columns in errors; SQL does not tell them."""
        model, returns = self._scorer(spark, titles)
        if self.bad_rows.report:
            returns = StructType().add(RESULT, returns).add(ERROR, "string")
        if titles is not None:
            model.name_columns(len(titles))
        mapped, identity = mapped and self.direct_read, f"{self.key} {self.bad_rows.report}"
        task_gpus = Cluster(spark).task_gpus if self.on_gpu else 0
        task_rows = rows_for_a_task(model, task_gpus, self.shared) if self.merge_partitions else 0
        function = column_function(
            spark, model, identity, returns, "predict", self.name, self.on_gpu, mapped, self.shared,
            task_rows,
        )  # fmt: skip
        if titles is None and not hasattr(function, "evalType"):
            raise SettingError(
                "Before Spark 4.1, SQL cannot get a vector. Return an array<double>."
            )
        return function

    def _scorer(
        self, spark: SparkSession, titles: Sequence[str] | None
    ) -> tuple[UserModel, DataType]:
        returns = F.udf(str, self.returns, useArrow=False).returnType
        outside = self.load if self.shared else None, self.prepare, self.split
        self.load.accumulators()  # seals it, also where it may have some
        if any(isinstance(each, Sealed) and each.accumulators() for each in outside):
            raise SettingError(
                "An accumulator cannot count in `prepare`, in `split` or in a shared model, which "
                "run outside the task. Return the count as a field of the result, and sum that."
            )
        preparation: Preparation | ImagePreparation | None = None
        if self.prepare is not None:
            processes = self.prepare_processes or Cluster(spark).core_share()
            if isinstance(self.prepare, Images):
                preparation = ImagePreparation(self.prepare, processes)
            else:
                preparation = Preparation(self.prepare, processes, self.group_by_length)
        model = UserModel(
            self.load, arrow_type(returns), self.format, self.batch_size,
            ColumnShapes(self.shapes, self.ragged), self.key, titles, self.bad_rows, preparation,
            str(spark.conf.get(ZONE)), self.pace, self._split(spark), self.group_by_length,
        )  # fmt: skip
        return model, ArrayType(returns) if self.split else returns

    def _split(self, spark: SparkSession) -> Split | None:
        if self.split is None:
            return None
        form = PieceForm(
            ragged=bool(self.ragged) or (self.pace.each_row and self.prepare is None),
            for_torch=self.format == "torch" and self.prepare is None,
            are_files=isinstance(self.prepare, Images),
            need_length=self.group_by_length,
        )
        return Split(self.split, self.prepare_processes or Cluster(spark).core_share(), form)
