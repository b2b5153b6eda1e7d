"""The estimators' keywords. Their Params take their defaults and their meanings from here."""

import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, ParamSpec

import numpy as np
from numpy.typing import NDArray
from pyspark.sql import DataFrame

from spark_gpu_bind.gang.network import Network
from spark_gpu_bind.gang.options import DEFAULT_SLOT_WAIT_SECONDS, DEFAULT_TIMEOUT_SECONDS
from spark_gpu_bind.storage.locations import PathLike

if TYPE_CHECKING:
    from xgboost import DMatrix

Scores = NDArray[np.float32]
Objective = Callable[[Scores, "DMatrix"], tuple[NDArray[np.floating], NDArray[np.floating]]]
Metric = Callable[[Scores, "DMatrix"], tuple[str, float]]
Keywords = ParamSpec("Keywords")


def _setting_given_keywords(constructor: Callable[Keywords, None]) -> Callable[Keywords, None]:
    """Send the caller's keywords to `setParams`: the body could not tell them from defaults."""

    @functools.wraps(constructor)
    def construct(*itself: Keywords.args, **given: Keywords.kwargs) -> None:
        constructor(*itself, **given)
        operator.methodcaller("setParams", **given)(itself[0])

    return construct


class EstimatorKeywords:
    """The constructor of XGBClassifier, XGBRegressor and XGBRanker."""

    @_setting_given_keywords
    def __init__(
        self,
        *,
        features: str | Sequence[str] | None = None,
        label: str | Sequence[str] = "label",
        weight: str | None = None,
        base_margin: str | None = None,
        group: str | None = None,
        validation: str | DataFrame | None = None,
        workers: int = 1,
        device: Literal["cuda", "cpu"] | str = "cuda",
        n_estimators: int = 100,
        early_stopping_rounds: int | None = None,
        maximize: bool | None = None,
        missing: float | None = math.nan,
        max_categories: int = 10_000,
        sparse: bool | None = None,
        external_memory: bool | None = None,
        xgb_model: object = None,
        obj: Objective | None = None,
        custom_metric: Metric | None = None,
        callbacks: object = None,
        extra_params: Mapping[str, object] | None = None,
        checkpoint_dir: PathLike | None = None,
        checkpoint_interval: int = 10,
        max_restarts: int = 2,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        wait_for_slots: float = DEFAULT_SLOT_WAIT_SECONDS,
        network: Network | None = None,
        balance: bool = True,
        memory_budget: int | None = None,
        direct_read: bool = True,
        progress: bool = True,
        batch_size: int | None = None,
        prediction_col: str | None = "prediction",
        probability_col: str | None = "probability",
        raw_prediction_col: str | None = "rawPrediction",
        prediction_index_col: str | None = "predictionIndex",
        label_index_col: str | None = "labelIndex",
        contributions_col: str | None = None,
        leaf_col: str | None = None,
        # XGBoost's own, from here on.
        objective: str | None = None,
        eval_metric: str | Sequence[str] | None = None,
        disable_default_eval_metric: bool | None = None,
        base_score: float | Sequence[float] | None = None,
        booster: Literal["gbtree", "dart"] | None = None,
        tree_method: Literal["hist", "auto"] | None = None,
        learning_rate: float | None = None,
        max_depth: int | None = None,
        max_leaves: int | None = None,
        grow_policy: Literal["depthwise", "lossguide"] | None = None,
        max_bin: int | None = None,
        gamma: float | None = None,
        min_child_weight: float | None = None,
        max_delta_step: float | None = None,
        reg_alpha: float | None = None,
        reg_lambda: float | None = None,
        subsample: float | None = None,
        sampling_method: Literal["uniform", "gradient_based"] | None = None,
        colsample_bytree: float | None = None,
        colsample_bylevel: float | None = None,
        colsample_bynode: float | None = None,
        scale_pos_weight: float | None = None,
        num_parallel_tree: int | None = None,
        multi_strategy: Literal["one_output_per_tree", "multi_output_tree"] | None = None,
        monotone_constraints: Mapping[str, int] | Sequence[int] | str | None = None,
        interaction_constraints: Sequence[Sequence[str | int]] | str | None = None,
        max_cat_to_onehot: int | None = None,
        max_cat_threshold: int | None = None,
        max_cached_hist_node: int | None = None,
        seed: int | None = None,
        seed_per_iteration: bool | None = None,
        nthread: int | None = None,
        verbosity: int | None = None,
        huber_slope: float | None = None,
        quantile_alpha: float | Sequence[float] | None = None,
        expectile_alpha: float | Sequence[float] | None = None,
        tweedie_variance_power: float | None = None,
        aft_loss_distribution: Literal["normal", "logistic", "extreme"] | None = None,
        aft_loss_distribution_scale: float | None = None,
        lambdarank_pair_method: Literal["topk", "mean"] | None = None,
        lambdarank_num_pair_per_sample: int | None = None,
        lambdarank_normalization: bool | None = None,
        lambdarank_score_normalization: bool | None = None,
        lambdarank_unbiased: bool | None = None,
        lambdarank_bias_norm: float | None = None,
        ndcg_exp_gain: bool | None = None,
        rate_drop: float | None = None,
        skip_drop: float | None = None,
        one_drop: bool | None = None,
        sample_type: Literal["uniform", "weighted"] | None = None,
        normalize_type: Literal["tree", "forest"] | None = None,
        **synonyms: object,
    ) -> None:
        """Only the keywords that are given count as set. From `objective` on they are XGBoost's
        own parameters, and None leaves XGBoost's default.

        Args:
            features: Feature columns. By default `features`, or else all without another role.
            label: The label column, or several. For survival:aft, the lower and upper bound.
            weight: A column of weights.
            base_margin: A column of initial margins, which `transform` needs too.
            group: A ranker's column of query ids.
            validation: A DataFrame of validation rows, or a boolean column that marks them.
            workers: The number of ranks, each with a GPU of its own.
            device: "cuda" for each task's own GPU, or "cpu".
            n_estimators: The number of boosting rounds.
            early_stopping_rounds: Stop after this many rounds without a better validation score.
            maximize: Whether a higher score is better. By default it is known from the metric.
            missing: A number that stands for a missing value, besides null and NaN.
            max_categories: The most distinct values in a string column, and the most classes.
            sparse: Keep vectors sparse, with zeros as missing. By default, if wide and sparse.
            external_memory: Keep the matrix outside the GPU. By default, if it does not fit.
            xgb_model: An XGBModel to continue from, or anything that `from_booster` takes.
            obj: A custom objective, as for xgboost.train.
            custom_metric: A custom metric, as for xgboost.train. It sees the rows of all ranks.
            callbacks: One or more xgboost.callback.TrainingCallback, run on every rank.
            extra_params: XGBoost parameters that are newer than this package.
            checkpoint_dir: A folder for checkpoints, to resume from after a lost rank.
            checkpoint_interval: The number of rounds between checkpoints.
            max_restarts: How often one fit resumes from its checkpoint.
            timeout: The seconds for which a rank may make no progress.
            wait_for_slots: The seconds to wait for more executors.
            network: The hosts and ports that the driver and the ranks use.
            balance: Spread the rows evenly. If false, partition i goes to rank i mod workers.
            memory_budget: The bytes of rows that a rank keeps in memory before it spills.
            direct_read: Send rows through mapped memory. If false, through Arrow, more slowly.
            progress: Show a progress bar.
            batch_size: The rows in each prediction. By default, 32 MiB of features.
            prediction_col: The output column of predictions. None turns an output off.
            probability_col: A classifier's output column of probabilities.
            raw_prediction_col: A classifier's output column of margins.
            prediction_index_col: The output column of the predicted class as 0, 1, ...
            label_index_col: The output column of the label as 0, 1, ...
            contributions_col: The output column of SHAP contributions.
            leaf_col: The output column of leaf indices.
            objective: The loss, such as "reg:absoluteerror". By default it suits the estimator.
            eval_metric: The metrics to record. Early stopping follows the last.
            disable_default_eval_metric: Do not record the objective's own metric.
            base_score: The prediction before the first tree.
            booster: Plain trees, or trees with dropout.
            tree_method: How splits are found. Only histograms are supported.
            learning_rate: The factor by which each new tree is shrunk.
            max_depth: The greatest depth of a tree, or 0 for any.
            max_leaves: The most leaves in a tree, or 0 for any number.
            grow_policy: Split the shallowest node first, or the one that gains most.
            max_bin: The most histogram bins for a feature.
            gamma: The least gain for which a leaf is split.
            min_child_weight: The least sum of hessians in a leaf.
            max_delta_step: The largest value of a leaf, or 0 for any.
            reg_alpha: The L1 penalty on leaf values.
            reg_lambda: The L2 penalty on leaf values.
            subsample: The share of rows that each round uses.
            sampling_method: How those rows are drawn.
            colsample_bytree: The share of features that each tree uses.
            colsample_bylevel: The share of those that each level uses.
            colsample_bynode: The share of those that each split uses.
            scale_pos_weight: The weight of the second class, relative to the first.
            num_parallel_tree: The trees in each round, for a random forest.
            multi_strategy: A tree for each output, or one for all.
            monotone_constraints: 1 where predictions must rise with a feature, -1 where fall.
            interaction_constraints: Groups of features that may share a branch.
            max_cat_to_onehot: With fewer categories than this, a split takes off only one.
            max_cat_threshold: The most categories that one split considers.
            max_cached_hist_node: The most histograms that are kept in memory.
            seed: The seed for sampling.
            seed_per_iteration: Seed each round from its number.
            nthread: The threads on each rank. By default, the task's cores.
            verbosity: How much XGBoost prints, from 0 to 3.
            huber_slope: Where reg:pseudohubererror turns from square to linear.
            quantile_alpha: The quantiles that reg:quantileerror predicts.
            expectile_alpha: The expectiles that reg:expectileerror predicts.
            tweedie_variance_power: The power of reg:tweedie, between 1 and 2.
            aft_loss_distribution: The distribution of survival:aft's noise.
            aft_loss_distribution_scale: The scale of that distribution.
            lambdarank_pair_method: How a ranker chooses pairs of rows.
            lambdarank_num_pair_per_sample: The pairs for each row, or the k of "topk".
            lambdarank_normalization: Scale a query's gradients by their sum.
            lambdarank_score_normalization: Scale a pair's gradient by its gap in score.
            lambdarank_unbiased: Correct clicks for their position. Needs one worker.
            lambdarank_bias_norm: The strength of the penalty on that correction.
            ndcg_exp_gain: Take 2 to the power of a label as its gain.
            rate_drop: The share of trees that dart drops in a round.
            skip_drop: The chance that a round of dart drops none.
            one_drop: Have dart drop at least one tree.
            sample_type: How dart draws the trees to drop.
            normalize_type: How dart weighs a new tree against those dropped.
            **synonyms: XGBoost's other names, such as `eta`, and Spark's, such as `labelCol`.

        Raises:
            SettingError: A keyword is unknown, or is given under two names. `fit` checks values.
        """
        super().__init__()


_PARAMETERS = inspect.signature(EstimatorKeywords.__init__).parameters
KEYWORDS = {name: p.default for name, p in _PARAMETERS.items() if p.kind is p.KEYWORD_ONLY}
MEANINGS = dict(re.findall(r"(?m)^ +(\w+): (.+)$", EstimatorKeywords.__init__.__doc__ or ""))
BOOSTER_PARAMETERS = list(KEYWORDS)[list(KEYWORDS).index("objective") :]
