"""One rank's part in a fit: agree on the rows, and train a model for each set of parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from spark_gpu_bind import logs
from spark_gpu_bind.errors import DataError, PreflightError
from spark_gpu_bind.gang import placement
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.features.encoder import Encoder
from spark_gpu_bind.xgboost.features.roles import LABEL, VALIDATION
from spark_gpu_bind.xgboost.features.schema import Feature, with_zeros_known
from spark_gpu_bind.xgboost.fit import communicator, gpu_memory
from spark_gpu_bind.xgboost.fit.checkpoints import BoosterCheckpoint
from spark_gpu_bind.xgboost.fit.checksum import checksum, checksum_by_column
from spark_gpu_bind.xgboost.fit.sharing import MATRIX_PARAMETERS, PickledAlone, matrix_key
from spark_gpu_bind.xgboost.fit.statistics import Findings, RowStatistics
from spark_gpu_bind.xgboost.fit.values import FitValues
from spark_gpu_bind.xgboost.saved.description import CLASSIFIER, Description, Label

log = logs.logger(__name__)


class Trained(NamedTuple):
    """A model from rank 0. `superseded` are other jobs whose checkpoints are no longer needed."""

    booster: bytes
    description: Description
    superseded: list[str]


@dataclass(frozen=True)
class Training:
    """What the driver sends to every rank, and each rank calls."""

    features: Sequence[Feature]
    roles: Mapping[str, str]
    censored: bool  # whether the label is a lower and an upper bound
    sets: Sequence[PickledAlone]  # they differ only in what `sharing` allows
    continued: bytes | None  # the booster of `xgb_model`, whose features are settled
    known_classes: tuple[Label, ...] | None
    own_checkpoint: bytes | None
    other_checkpoints: Sequence[BoosterCheckpoint]
    most_bytes: int  # once the models take more, the remaining sets are left to another launch
    among_warm_workers: bool  # whether the hook has left small idle workers on the GPUs

    @property
    def values(self) -> FitValues:
        """For what all the sets have in common."""
        return self.sets[0].values

    def __call__(self, context: RankContext) -> list[Trained]:
        values, ports = self.values, self.values.gang.network.ports
        target = library.array_format(context.device)
        self._require_suitable(context)
        single_label = not any(LABEL in peer.shapes for peer in context.peers)
        classifies = values.task == CLASSIFIER and single_label
        statistics = RowStatistics(self.roles, self.censored, classifies, values.max_categories)
        sized = statistics.widths(self.features, context.peers)
        if self.among_warm_workers:
            gpu_memory.make_room(context.rows, sized, target)
        own = replace(
            statistics.of_rank(context.store, sized),
            tracker=communicator.start_tracker(context, ports),
            free_bytes=gpu_memory.free_bytes(target),
            checksums=self._checksums(context),
        )
        findings = [Findings(**found) for found in context.all_gather(asdict(own))]
        settled = self.continued is not None
        features, classes = statistics.merge(sized, findings, values.sparse, settled)
        classes = self._checked_classes(classes)
        if VALIDATION in self.roles and not any(found.held_out for found in findings):
            raise DataError("There are no validation rows. Check `validation`, or remove it.")

        encoder = Encoder(features, values.missing, target)  # it refuses zeros of unknown meaning
        external = gpu_memory.needs_external_memory(values.external_memory, encoder, findings)
        log.debug("Rank %d: %d rows, external=%s", context.rank, own.rows, external)
        blank = Description(
            task=values.task,
            features=with_zeros_known(features, False),
            classes=None if classes is None else tuple(classes),
            label=self.roles[LABEL] if single_label else None,
            missing=values.missing,
        )
        if arguments := findings[0].tracker:
            communicator.join(context, arguments, ports)
        with (
            gpu_memory.explaining_exhaustion(context, encoder, external)
            if context.device.is_gpu
            else library.explaining_hidden_gpus()
        ):
            return self._train_each(context, encoder, external, blank, findings)

    def _train_each(
        self,
        context: RankContext,
        encoder: Encoder,
        external: bool,
        blank: Description,
        findings: Sequence[Findings],
    ) -> list[Trained]:
        # These import XGBoost, which the driver does without.
        from spark_gpu_bind.xgboost.fit import boosting, matrices, resuming, rounds

        builder = matrices.MatrixBuilder(
            context, encoder, self.roles, blank.classes, self.censored, external
        )
        fresh = resuming.fresh_states(blank.features, blank.classes, findings)
        sets = [each.values for each in self.sets]
        keys, lengths = [*map(matrix_key, sets)], [values.n_estimators for values in sets]
        quantise = [n for n, key in enumerate(keys) if not (n and key and key == keys[n - 1])]
        models: list[Trained] = []
        for n, values in enumerate(sets):
            if n and context.all_gather(sum(len(m.booster) for m in models))[0] > self.most_bytes:
                break
            start = resuming.choose_start(
                values, fresh, self.continued, self.own_checkpoint, self.other_checkpoints
            )
            chosen = boosting.parameters(values, context.device, blank, start.booster is not None)
            log.debug("Rank %d: %s, new matrix=%s", context.rank, chosen, n in quantise)
            if n in quantise:
                options = {name: chosen[name] for name in MATRIX_PARAMETERS if name in chosen}
                builder.build_all(options, last=n == quantise[-1])
            others = sum(lengths[:n]), sum(lengths[n + 1 :])
            progress = rounds.Rounds(
                context, values, start.state, others, builder.matrices, encoder.target
            )
            model = boosting.boost(chosen, start.booster, progress, blank)
            if context.rank == 0:
                models.append(Trained(*model, start.superseded))
        return models

    def _require_suitable(self, context: RankContext) -> None:
        if context.device.is_gpu and context.world_size > 1:
            placement.require_supported_hosts(context.peers)
            library.require_nccl()
        if self.values.checkpoint_dir and context.rank == 0 and not context.reporter.connected:
            raise PreflightError(
                "Checkpoints are written by the driver, which rank 0 cannot reach. Pass "
                "network=Network(host=..., ports=...) with an address that executors can reach."
            )

    def _checksums(self, context: RankContext) -> list[int]:
        if not self.values.checkpoint_dir:
            return [0]
        own = [checksum(context.store)]
        if self.other_checkpoints:
            own.append(checksum_by_column(context.store, self.features))
        return own

    def _checked_classes(self, classes: list[Label] | None) -> list[Label] | None:
        if classes is not None and self.known_classes is not None:
            return list(self.known_classes)
        if classes is not None and len(classes) < 2:
            raise DataError(
                f"The label column {self.roles[LABEL]!r} has only the value {classes[0]!r}. A "
                "classifier needs at least two."
            )
        return classes
