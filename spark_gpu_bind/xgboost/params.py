"""The estimators' and the model's parameters, as Spark ML Params with the usual accessors."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pyspark.ml.param import Param, Params

from spark_gpu_bind.errors import SettingError, did_you_mean
from spark_gpu_bind.xgboost.keywords import KEYWORDS, MEANINGS

_ALSO_FOR_SCORING = ("device", "base_margin", "direct_read", "batch_size")
MODEL_PARAMETERS = [n for n in KEYWORDS if n.endswith("_col") or n in _ALSO_FOR_SCORING]
TRAINING_PARAMETERS = [name for name in KEYWORDS if name not in MODEL_PARAMETERS]
SPARK_NAMES = {
    "featuresCol": "features",
    "labelCol": "label",
    "leafCol": "leaf_col",
    "predictionCol": "prediction_col",
    "probabilityCol": "probability_col",
    "rawPredictionCol": "raw_prediction_col",
    "validationIndicatorCol": "validation",
    "weightCol": "weight",
}
SYNONYMS = SPARK_NAMES | {
    "alpha": "reg_alpha",
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "min_split_loss": "gamma",
    "n_jobs": "nthread",
    "num_boost_round": "n_estimators",
    "num_round": "n_estimators",
    "random_state": "seed",
}
_FROM_XGBOOST_SPARK = {
    "base_margin_col": "Use base_margin.",
    "enable_categorical": "Remove it: string columns are always categorical.",
    "enable_sparse_data_optim": "Use sparse.",
    "features_col": "Use features.",
    "label_col": "Use label.",
    "num_class": "Remove it: the classes are counted from the labels.",
    "num_workers": "Use workers.",
    "pred_contrib_col": "Use contributions_col.",
    "qid_col": "Use group.",
    "use_gpu": "Use device.",
    "validation_indicator_col": "Use validation.",
    "weight_col": "Use weight.",
}


class Parameters(Params):
    """Every parameter is a Param, as in `.max_depth`, with `getMaxDepth` and `setMaxDepth`."""

    table: ClassVar[Collection[str]] = KEYWORDS  # those that may be set

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self) -> None:
        super().__init__()
        for name, default in KEYWORDS.items():
            setattr(self, name, Param(self, name, MEANINGS.get(name, "")))
            self._setDefault(**{name: default if name in self.table else None})
        self._params = None  # Params caches the list that it finds

    def setParams(self, **values: object) -> Self:
        """Set parameters, and return this object.

        Args:
            **values: Parameters by name. A model takes only those for scoring.

        Raises:
            SettingError: A keyword is unknown, is given twice, or was settled by training.
        """
        named: dict[str, object] = {}
        for given, value in values.items():
            name = SYNONYMS.get(given, given)
            if name in KEYWORDS and name not in self.table:
                raise SettingError(f"{given} was settled by training. Set it on the estimator.")
            if name not in self.table:
                advice = _FROM_XGBOOST_SPARK.get(given) or did_you_mean(given, self.table).strip()
                raise SettingError(
                    f"{type(self).__name__} has no parameter {given!r}. "
                    + (advice or "explainParams() lists them; newer ones go in extra_params.")
                )
            if name in named:
                raise SettingError(f"{name} is given twice, once as a synonym. Give it once.")
            named[name] = value
        return self._set(**named)

    def values(self) -> dict[str, object]:
        """The value or the default of every parameter that may be set, by name."""
        return {name: self.getOrDefault(name) for name in self.table}

    def chosen(self) -> dict[str, object]:
        """The parameters that were given a value, by name."""
        return {name: self.getOrDefault(name) for name in KEYWORDS if self.isSet(name)}

    def getFeaturesCol(self) -> str | list[str]:
        """The value of `features`, or Spark's usual "features" if it has none."""
        given: str | list[str] | None = self.getOrDefault("features")
        return "features" if given is None else given


def _add_accessors(title: str, name: str) -> None:
    def getter(self: Parameters) -> object:
        return self.getOrDefault(name)

    def setter(self: Parameters, value: object) -> Parameters:
        return self.setParams(**{name: value})

    getter.__doc__ = f"The value of `{name}`, or its default."
    setter.__doc__ = f"Set `{name}`, and return this object.\n\nArgs:\n    value: Its new value."
    methods: dict[str, Callable[..., object]] = {f"get{title}": getter, f"set{title}": setter}
    for called, method in methods.items():
        method.__name__ = method.__qualname__ = called
        if not hasattr(Parameters, called):
            setattr(Parameters, called, method)


def _same_param(name: str) -> property:
    return property(lambda self: getattr(self, name), doc=f"Spark's name for the Param `{name}`.")


for _name in KEYWORDS:
    _add_accessors(_name.title().replace("_", ""), _name)
for _spark_name, _name in SPARK_NAMES.items():
    _add_accessors(_spark_name[0].upper() + _spark_name[1:], _name)
    setattr(Parameters, _spark_name, _same_param(_name))
