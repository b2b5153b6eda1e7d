"""What a trained model tells about itself."""

from typing import TYPE_CHECKING

from spark_gpu_bind import settings
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.saved.description import Description, History, Importance, Label

if TYPE_CHECKING:
    from xgboost import Booster


class Inspection:
    """XGBModel's read-only side."""

    saved_booster: bytes
    description: Description

    def get_booster(self) -> "Booster":
        """A new xgboost.Booster on the CPU, with `feature_names`, in which [ ] < become ( ) _.

        It takes a category as its place in `categories`. It does not check that a pandas column's
        codes are those, so encode with pd.Categorical(values, model.categories[name]).
        """
        return library.load_named_booster(self.saved_booster, self.feature_names)

    @property
    def categories(self) -> dict[str, list[str]]:
        """Each categorical column's values, in the order of their codes."""
        known = self.description.features
        return {f.name: list(f.categories) for f in known if f.categories is not None}

    @property
    def classes(self) -> list[Label] | None:
        """The labels, in the order of the probabilities. None unless it chooses among classes."""
        return None if self.description.classes is None else list(self.description.classes)

    @property
    def evals_result(self) -> History:
        """Each round's scores, as in evals_result["validation"]["rmse"]."""
        return self.description.history

    @property
    def best_iteration(self) -> int | None:
        """The last round that early stopping kept, counted from 0. None without early stopping."""
        return self.description.best_iteration

    @property
    def feature_names(self) -> list[str]:
        """A name for each column of the booster's matrix, such as `age` or `pixels[3]`."""
        return self.description.input_names()

    def feature_importances(self, kind: Importance = "gain") -> dict[str, float]:
        """XGBoost's importance for each of `feature_names`; 0 if it is unused.

        Args:
            kind: "gain", "cover", "weight", "total_gain" or "total_cover", as XGBoost defines them.

        Raises:
            SettingError: This model has no importance of that kind.
        """
        known = self.description.importances
        scores = known[settings.choice("kind", kind, list(known))]
        return {name: scores.get(str(slot), 0.0) for slot, name in enumerate(self.feature_names)}
