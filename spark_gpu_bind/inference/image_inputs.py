"""The Inputs of `prepare=Images(...)`."""

from dataclasses import dataclass

import pyarrow as pa

from spark_gpu_bind.binding.assignment import CPU, Device
from spark_gpu_bind.data.images import decoder
from spark_gpu_bind.data.images.spec import Images
from spark_gpu_bind.data.images.staging import Stager, require_files
from spark_gpu_bind.driver.preflight import CoreShare
from spark_gpu_bind.errors import DataError, SettingError
from spark_gpu_bind.inference import failures
from spark_gpu_bind.inference.arguments import Arguments
from spark_gpu_bind.inference.contracts import Inputs, Part, Runner
from spark_gpu_bind.inference.preparation import process_count

# The decoder's calls to the driver slow each of the model's launches, so those must be few.
_ROWS_BESIDE_DECODER, _BATCH_BYTES = 512, 384 << 20


@dataclass(frozen=True)
class ImagePreparation:
    images: Images
    processes: int | CoreShare  # here they are threads, since Pillow decodes without Python's lock

    def batch_rows(self, usual: int) -> int:
        rows = _ROWS_BESIDE_DECODER if self.images.uses_gpu else usual
        return min(rows, max(_BATCH_BYTES // self.images.row_bytes, 1))

    def start_decoder(self, device: Device) -> None:
        if self.images.uses_gpu:
            decoder.of(device)

    def inputs(self, limits: tuple[int, int], first: pa.RecordBatch, runner: Runner) -> Inputs:
        if first.num_columns != 1:
            raise SettingError(f"Images takes one column of files, and not {first.num_columns}.")
        require_files(first.schema[0].type, first.schema[0].name)
        return _ImageInputs(limits, Stager(self.images, process_count(self.processes)), runner)


@dataclass
class _ImageInputs:
    limits: tuple[int, int]
    stager: Stager
    runner: Runner
    width: int = 2  # so that the cores go on while a batch waits for its last file

    def prepare(self, table: pa.Table, searching: bool) -> list[Part]:
        parts, start = [], 0
        for rows, made in self.stager.runs(table.column(0), self.runner.share_for_cores):
            ready = (
                failures.fault(made, CPU)
                if isinstance(made, DataError)
                else Arguments(rows, [made])
            )
            parts.append(Part(table.slice(start, rows), ready))
            start += rows
        return parts

    def may_run_ahead(self) -> bool:
        return False

    def close(self) -> None:
        self.stager.close()
