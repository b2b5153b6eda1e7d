"""One rank's part in a fit."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pyspark import TaskContext

from spark_gpu_bind.data.encoder import Encoder
from spark_gpu_bind.data.features import Feature
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.distributed import network, placement
from spark_gpu_bind.distributed.context import RankContext
from spark_gpu_bind.errors import (
    DataError,
    GpuMemoryError,
    ModelFileError,
    PreflightError,
    SettingError,
)
from spark_gpu_bind.xgboost import constraints, library, rounds
from spark_gpu_bind.xgboost.description import CLASSIFIER, RANKER, Description, booster_facts
from spark_gpu_bind.xgboost.inputs import LABEL, VALIDATION
from spark_gpu_bind.xgboost.matrices import MatrixBuilder
from spark_gpu_bind.xgboost.survey import Survey, checksum
from spark_gpu_bind.xgboost.tracking import tracker

_TRAINING_BYTES_PER_ROW = 64  # gradients, predictions and row indices
_USABLE_SHARE = 0.8
_OUT_OF_MEMORY = ("out of memory", "cudaErrorMemoryAllocation", "Memory allocation error")


@dataclass(frozen=True)
class Training:
    task: str
    features: Sequence[Feature]
    roles: Mapping[str, str]
    parameters: Mapping[str, Any]  # XGBoost's
    values: Mapping[str, Any]  # the estimator's
    ports: network.Ports
    start: bytes | None  # a model to continue, or a checkpoint
    known_classes: tuple[Any, ...] | None
    continues: bool  # whether the features come from a model, and so are settled
    same_fit: bool  # whether a checkpoint in `start` was written by this very fit

    def __call__(self, context: RankContext) -> tuple[bytes, Description] | None:
        xgb, target = library.xgboost(), library.array_format(context.device)
        if context.device.is_gpu and context.world_size > 1:
            placement.require_supported_hosts(context.peers)
            library.require_nccl()
        if self.values["checkpoint_dir"] and context.rank == 0 and not context.reporter.connected:
            raise PreflightError(
                "Checkpoints are written by the driver, which rank 0 cannot reach. Pass "
                "network=Network(host=..., ports=...) with an address that executors can reach."
            )
        single_label = not any(LABEL in peer.shapes for peer in context.peers)
        classifies = self.task == CLASSIFIER and single_label
        survey = Survey(self.features, self.roles, classifies, self.values["max_categories"])
        sized = survey.widths(context.peers)
        own = survey.take(context.store, sized) | self._meeting_facts(context, target)
        own["checksum"] = checksum(context.store) if self.values["checkpoint_dir"] else 0
        findings = context.all_gather(own)
        features, classes = survey.merge(sized, findings, self.values["sparse"], self.continues)
        classes = self._checked_classes(classes)
        if VALIDATION in self.roles and not any(found["held_out"] for found in findings):
            raise DataError("There are no validation rows. Check `validation`, or remove it.")

        encoder = Encoder(features, self.values["missing"], target)
        external = self._needs_external_memory(xgb, encoder, findings)
        parameters = constraints.by_position(self._parameters(context, classes), features)
        options = {name: v for name, v in parameters.items() if name in ("max_bin", "nthread")}
        builder = MatrixBuilder(context, encoder, target, self.roles, classes, external, options)
        self._join(context, xgb, findings[0]["tracker"])
        identity = [[asdict(feature) for feature in features], classes]
        rows = [sum(found[key] for found in findings) for key in ("rows", "checksum")]
        state = {"schema": _digest(identity), "rows": rows}
        with _explaining_memory(context, encoder, target, external):
            booster, progress = self._boost(context, xgb, builder, parameters, state)
        if context.rank:
            return None
        description = Description(
            task=self.task,
            features=tuple(features),
            classes=None if classes is None else tuple(classes),
            label=self.roles[LABEL] if single_label else None,
            missing=self.values["missing"],
            best_iteration=None if progress.best is None else booster.num_boosted_rounds() - 1,
            history=progress.history,
            **booster_facts(booster, xgb.__version__),
        )
        return bytes(booster.save_raw("ubj")), description

    def _meeting_facts(self, context: RankContext, target: NumpyFormat) -> dict[str, Any]:
        arguments = None
        if context.rank == 0 and context.world_size > 1:
            # Beside rank 0, which the ranks can reach where the driver or a Connect client is not.
            host, timeout = context.peers[0].host, context.collective_timeout
            running = tracker(context.world_size, host, ports=self.ports, timeout=timeout)
            arguments = context.on_success.enter_context(running).worker_args()
        free = target.library.cuda.runtime.memGetInfo()[0] if context.device.is_gpu else None
        return {"tracker": arguments, "free_bytes": free}

    def _join(self, context: RankContext, xgb: Any, arguments: dict[str, Any] | None) -> None:
        if arguments is None:
            return
        arguments["dmlc_task_id"] = f"{context.rank:08d}"
        if self.ports is not None:
            library.require_version(xgb, (3, 3), "Fixed ports between XGBoost's ranks")
            host, ports = context.peers[context.rank].host, network.parse_ports(self.ports)
            own_share = ports[context.local_rank :: context.local_world_size] or ports
            arguments["dmlc_worker_port"] = network.free_port(host, own_share)
        communicator = xgb.collective.CommunicatorContext(**arguments)
        communicator.__enter__()
        # The tracker ends with rank 0, so all must have left it by then.
        context.on_success.callback(context.all_gather, None)
        context.on_success.push(communicator)

    def _checked_classes(self, classes: list[Any] | None) -> list[Any] | None:
        if classes is not None and self.known_classes is not None:
            return list(self.known_classes)
        if classes is not None and len(classes) < 2:
            raise DataError(
                f"The label column {self.roles[LABEL]!r} has only the value {classes[0]!r}. A "
                "classifier needs at least two."
            )
        return classes

    def _parameters(self, context: RankContext, classes: list[Any] | None) -> dict[str, Any]:
        many = classes is not None and len(classes) > 2
        default = {RANKER: "rank:ndcg", CLASSIFIER: "multi:softprob" if many else "binary:logistic"}
        task = TaskContext.get()
        parameters = {
            "objective": default.get(self.task, "reg:squarederror"),
            "nthread": task.cpus() if task else 1,
            "tree_method": "hist",
            **self.parameters,
            "device": str(context.device),
        }
        if self.start is not None and "objective" not in self.parameters:
            del parameters["objective"]  # the trees so far keep theirs
        elif parameters["objective"] == "multi:softprob" and classes:
            parameters["num_class"] = len(classes)
        elif many:
            raise SettingError(
                f"objective is {parameters['objective']!r}, but the label has "
                f"{len(classes or ())} classes. Remove it, or use 'multi:softprob'."
            )
        return parameters

    def _needs_external_memory(
        self, xgb: Any, encoder: Encoder, findings: Sequence[dict[str, Any]]
    ) -> bool:
        external = self.values["external_memory"]
        if external is None:
            row_bytes = _quantised_row_bytes(encoder)
            external = not encoder.sparse and any(
                (found["rows"] + found["held_out"]) * row_bytes
                > _USABLE_SHARE * found["free_bytes"]
                for found in findings
                if found["free_bytes"]
            )
            if external:
                print("The rows do not fit in GPU memory; using XGBoost's external memory.")
        if external:
            library.require_version(xgb, (3, 0), "External memory")
            if encoder.sparse and findings[0]["free_bytes"]:
                raise SettingError(
                    "On a GPU, XGBoost's external memory takes no sparse rows. Pass sparse=False "
                    "or external_memory=False."
                )
        return bool(external)

    def _boost(
        self,
        context: RankContext,
        xgb: Any,
        builder: MatrixBuilder,
        parameters: dict[str, Any],
        state: dict[str, Any],
    ) -> tuple[Any, rounds.Rounds]:
        values, start = self.values, None
        if self.start is not None:
            start = _for_category_codes(self.start)
            state = self._resumed(json.loads(start.attr(rounds.STATE_ATTRIBUTE) or "{}"), state)
            start.set_attr(**{rounds.STATE_ATTRIBUTE: None}, best_iteration=None, best_score=None)
            start.feature_names = None
        progress = rounds.Rounds(
            context,
            values["n_estimators"],
            values["early_stopping_rounds"],
            values["maximize"],
            values["checkpoint_interval"] if values["checkpoint_dir"] else None,
            state,
        )
        training = builder.build()
        evaluated = [(training, rounds.TRAIN)]
        if VALIDATION in self.roles:
            evaluated.append((builder.build(training), rounds.VALIDATION))
        if not builder.external:
            context.store.close()
        if context.device.is_gpu:
            builder.target.library.get_default_memory_pool().free_all_blocks()
            builder.target.library.get_default_pinned_memory_pool().free_all_blocks()
        booster = xgb.train(
            parameters,
            training,
            values["n_estimators"] - progress.done,
            evals=evaluated,
            obj=values["obj"],
            custom_metric=values["custom_metric"],
            xgb_model=start,
            callbacks=[
                _staying_on_device(xgb, context),
                progress.callback(xgb),
                *values["callbacks"],
            ],
            verbose_eval=False,
        )
        if progress.best is not None:  # cut, so that plain XGBoost predicts the same from the file
            booster = booster[: booster.num_boosted_rounds() - progress.done + progress.best + 1]
        return booster, progress

    def _resumed(self, saved: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        keys = ["schema"] if self.same_fit else ["schema", "rows"]
        if saved and any(saved[key] != state[key] for key in keys):
            raise ModelFileError(
                f"The checkpoint in {self.values['checkpoint_dir']} was made from other rows. "
                "Delete it to start afresh, or use another checkpoint_dir."
            )
        return saved or state


def _staying_on_device(xgb: Any, context: RankContext) -> Any:
    class StayOnDevice(xgb.callback.TrainingCallback):  # type: ignore[misc]
        def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
            if epoch == 0:  # left alone, it warns and trains on the CPU
                library.require_on(context.device, model)
            return False

    return StayOnDevice()


def _for_category_codes(saved: bytes) -> Any:
    """A booster that remembers pandas categories refuses to train on their codes."""
    booster = library.load_booster(saved)
    if not library.stored_categories(booster):
        return booster
    model = json.loads(booster.save_raw("json"))
    trees = model["learner"]["gradient_booster"]
    trees = trees.get("gbtree", trees)["model"]
    trees["cats"] = {key: [] for key in trees["cats"]}
    return library.load_booster(json.dumps(model).encode())


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _quantised_row_bytes(encoder: Encoder) -> int:
    return 2 * encoder.width + _TRAINING_BYTES_PER_ROW


@contextlib.contextmanager
def _explaining_memory(
    context: RankContext, encoder: Encoder, target: NumpyFormat, external: bool
) -> Iterator[None]:
    if not context.device.is_gpu:
        with library.explaining_hidden_gpus():
            yield
        return
    free, total = target.library.cuda.runtime.memGetInfo()
    try:
        yield
    except Exception as error:
        from_cupy = isinstance(error, target.library.cuda.memory.OutOfMemoryError)
        if not (from_cupy or any(sign in str(error) for sign in _OUT_OF_MEMORY)):
            raise
        needed = context.rows * _quantised_row_bytes(encoder)
        raise GpuMemoryError(
            f"{context.device.name} ran out of memory. It had {free >> 20} of {total >> 20} MiB "
            f"free; this rank's {context.rows} rows of {encoder.width} features take up to "
            f"{needed >> 20} MiB, and histograms come on top. Add workers, "
            f"{'' if external else 'pass external_memory=True, '}lower max_bin or max_depth, or "
            f"end other processes on the GPU. Cause: {str(error).strip()[:300]}"
        ) from None
