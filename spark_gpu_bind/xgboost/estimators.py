"""XGBClassifier, XGBRegressor and XGBRanker: Spark ML estimators that train on one GPU a rank."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

from pyspark.ml import Estimator
from pyspark.ml.param.shared import HasWeightCol
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame

from spark_gpu_bind.errors import ModelFileError, SettingError
from spark_gpu_bind.storage.whole import Files
from spark_gpu_bind.xgboost.keywords import EstimatorKeywords
from spark_gpu_bind.xgboost.model import XGBModel
from spark_gpu_bind.xgboost.params import Parameters
from spark_gpu_bind.xgboost.request import Request, fit_together, requests_by_rows
from spark_gpu_bind.xgboost.saved import layout, metadata
from spark_gpu_bind.xgboost.saved.description import CLASSIFIER, RANKER, REGRESSOR, Task
from spark_gpu_bind.xgboost.tuning import SharedFits

if TYPE_CHECKING:
    from pyspark.ml._typing import ParamMap


# OneVsRest passes weights on only to a HasWeightCol.
class _XGBEstimator(
    EstimatorKeywords,
    Parameters,
    Estimator[XGBModel],
    HasWeightCol,
    MLWritable,
    MLReadable["_XGBEstimator"],
):
    task: ClassVar[Task]
    _left_out: tuple[str, ...] = ()  # of the saved form that this was loaded from

    @overload
    def fit(
        self, dataset: DataFrame, params: "ParamMap | None" = None, **values: object
    ) -> XGBModel: ...

    @overload
    def fit(
        self, dataset: DataFrame, params: "Sequence[ParamMap]", **values: object
    ) -> list[XGBModel]: ...

    def fit(self, dataset: DataFrame, params: Any = None, **values: object) -> object:
        """Train a model. The input is evaluated once.

        Args:
            dataset: The rows, with their features and labels.
            params: A Spark ML param map for this call, or a list of them.
            **values: Parameters for this call, as in fit(df, validation=held_out).

        Returns:
            An XGBModel; or, for a list of param maps, one for each.

        Raises:
            SettingError: A parameter has a value that cannot be used.
            DataError: A column is absent, or has a type or a value that cannot be used.
            PreflightError: The cluster cannot run `workers` ranks at once.
            RankError: A rank raised, stalled, or died with no restart left.
            ModelFileError: A checkpoint cannot be written, or is of other rows.
        """
        estimator = self.copy().setParams(**values) if values else self
        return Estimator.fit(estimator, dataset, params)

    def fitMultiple(
        self, dataset: DataFrame, paramMaps: "Sequence[ParamMap]"
    ) -> Iterator[tuple[int, XGBModel]]:
        """Train the models that separate fits would, with the rows loaded as seldom as possible.

        CrossValidator and TrainValidationSplit call this. Maps that differ only in how trees are
        grown share one load of the rows, and are trained one after another by the same ranks.

        Args:
            dataset: The rows, with their features and labels.
            paramMaps: A Spark ML param map for each model.

        Returns:
            A thread-safe iterator of (index in `paramMaps`, model), in any order. It trains as it
            is read, raises what `fit` does, and starts no more training after an error.

        Raises:
            SettingError: A map has a value that cannot be used. No job has run.
        """
        kind = type(self)
        if (kind.fit, kind._fit) != (_XGBEstimator.fit, _XGBEstimator._fit):  # a subclass's own
            return super().fitMultiple(dataset, paramMaps)
        estimators = [self.copy(each)._complete() for each in paramMaps]
        requests, groups = requests_by_rows(self.task, estimators)
        return SharedFits(groups, lambda group: fit_together(dataset, [requests[n] for n in group]))

    def _fit(self, dataset: DataFrame) -> XGBModel:
        return fit_together(dataset, [Request.of(self.task, self._complete())])[0]

    def _complete(self) -> Self:
        if lacking := self._still_left_out():
            raise SettingError(
                f"This estimator was saved without its {' and '.join(lacking)}. Give it again, as "
                f"in setParams({lacking[0]}=...), or set it to None to train without."
            )
        return self

    def _still_left_out(self) -> list[str]:
        return [name for name in self._left_out if not self.isSet(name)]

    def write(self) -> layout.Writer:
        """A writer, as in write().overwrite().save(path).

        Nothing is pickled. So parameters that hold code or data, such as `obj` or a `validation`
        DataFrame, are left out with a warning, and the loaded estimator's `fit` asks for them.
        """

        def files() -> Files:
            plain = metadata.plain_values(self.chosen())
            if left_out := [*(n for n in self.chosen() if n not in plain), *self._still_left_out()]:
                warnings.warn(
                    f"{type(self).__name__} is saved without its {' and '.join(left_out)}, since "
                    "code and data are not saved. Give it again before fitting the loaded one.",
                    stacklevel=3,
                )
            kind = metadata.CLASS_PREFIX + type(self).__name__
            return layout.estimator_files(
                metadata.Metadata(kind, self.uid, plain, {}, (*left_out,))
            )

        return layout.Writer(files)

    @classmethod
    def read(cls) -> layout.Reader["_XGBEstimator"]:
        """A reader, as in read().load(path), which raises ModelFileError for any other folder."""

        def restore(location: str, files: Files) -> _XGBEstimator:
            saved = layout.read_metadata(location, files)
            if not saved.class_name.endswith(f".{cls.__name__}"):
                raise ModelFileError(f"{location} holds a {saved.class_name}. Use its load.")
            estimator = cls().setParams(**saved.values)._resetUid(saved.uid)
            estimator._left_out = saved.left_out
            return estimator

        return layout.Reader(restore)


class XGBClassifier(_XGBEstimator):
    """Trains boosted trees that choose among classes, with one rank on each GPU.

    Labels may be numbers, strings or booleans, and predictions come back in those values. Several
    label columns are each a yes or a no. `__init__` describes the parameters.
    """

    task = CLASSIFIER


class XGBRegressor(_XGBEstimator):
    """Trains boosted trees that predict a number, with one rank on each GPU.

    With several labels or quantiles, the prediction is an array. `__init__` describes the
    parameters.
    """

    task = REGRESSOR


class XGBRanker(_XGBEstimator):
    """Trains boosted trees that order the rows of each query, with one rank on each GPU.

    `group` names the column of query ids, and a query's rows stay on one rank. `__init__`
    describes the parameters.
    """

    task = RANKER
