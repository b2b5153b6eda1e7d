"""The `prepare` of `RankContext.batches`: the next batch's files are decoded during this step."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from spark_gpu_bind.data.formats import NumpyFormat, Staged
from spark_gpu_bind.data.images import decoder
from spark_gpu_bind.data.images.spec import Images, placed
from spark_gpu_bind.data.images.staging import Pictures, Stager, require_files
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.gang.rank.split import Batch, Choice, Split


class ImageColumns:
    def __init__(
        self, prepare: object, rows: Split, choice: Choice, target: NumpyFormat, cores: int
    ) -> None:
        if not (
            isinstance(prepare, Mapping) and all(isinstance(v, Images) for v in prepare.values())
        ):
            raise SettingError(
                f"prepare is {prepare!r:.80}; name each column of files, as in "
                "{'content': sgb.Images(resize=256, crop=224)}."
            )
        stored = rows.choose(list(prepare), False).names
        where = target.device.is_gpu, target.library is not np
        self._images = {stored[name]: placed(prepare[name], *where) for name in prepare}
        for name in self._images:
            require_files(rows.store.schema.field(name).type, name)
            if name not in choice.names.values():
                raise SettingError(f"`prepare` names column {name!r}. Add it to `columns`.")
        self._choice, self._target, self._cores = choice, target, cores
        if any(each.uses_gpu for each in self._images.values()):
            decoder.of(target.device)

    def batches(self, tables: Iterable[pa.Table]) -> Iterator[Batch]:
        names = self._choice.names
        others = {asked: name for asked, name in names.items() if name not in self._images}
        with contextlib.ExitStack() as cleanup:
            thread = ThreadPoolExecutor(1, "spark-gpu-bind-images")
            stagers = {
                name: cleanup.enter_context(contextlib.closing(Stager(images, self._cores)))
                for name, images in self._images.items()
            }
            cleanup.callback(thread.shutdown, wait=False, cancel_futures=True)
            begun = ((table, thread.submit(self._begin, stagers, table)) for table in tables)
            for current, _ in itertools.pairwise(itertools.chain(begun, [None])):
                assert current
                table, staged = current
                batch = self._choice._replace(names=others).batch(table, self._target)
                made = {name: self._target.upload(each) for name, each in staged.result().items()}
                yield {a: batch[a] if a in others else made[name] for a, name in names.items()}

    def _begin(self, stagers: dict[str, Stager], table: pa.Table) -> dict[str, Staged]:
        staged: dict[str, Staged] = {}
        for name, stager in stagers.items():
            staged[name] = np.empty((0, 3, *self._images[name].crop), self._images[name].dtype)
            for _, made in stager.runs(table[name], decoder.share_for_cores(self._target.device)):
                if isinstance(made, DataError):
                    raise DataError(
                        f"Column {name!r} has a bad file. {made} To find such rows before "
                        "training, score the column with Images and `error_col`."
                    )
                staged[name] = (
                    decoder.decoding([made], self._target) if isinstance(made, Pictures) else made
                )
        return staged
