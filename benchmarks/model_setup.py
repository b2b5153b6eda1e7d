"""What every engine of models.py is given, and how its model's calls are timed."""

import functools
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from model_works import Work


class Setup(NamedTuple):
    work: Work
    file: str
    cores: int
    device: str
    copies: int
    spark_conf: dict

    @property
    def load(self):
        watched = functools.partial(_noting_calls, self._calls)
        return self.work.code.loader(self.device == "cpu", watched)

    @property
    def _calls(self):
        return Path(f"{self.file}.calls")

    def load_for_host_arrays(self):
        import torch

        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        model = self.load(self.device)
        infer = torch.inference_mode()(model)
        return lambda rows: infer(torch.as_tensor(rows, device=self.device)).cpu().numpy()

    def load_for_files(self):
        """The model, behind a decoder on the same device."""
        model, decode = self.load_for_host_arrays(), self.work.code.device_decoder(self.device)
        return lambda files: model(decode(files))

    def take_scoring_seconds(self):
        """How long the calls since the last time would take at their pace from first to last."""
        ends, sizes = np.loadtxt(self._calls, ndmin=2).T
        self.forget_calls()
        return np.ptp(ends) * sizes.sum() / sizes[1:].sum() if len(ends) > 1 else None

    def forget_calls(self):
        self._calls.unlink(missing_ok=True)


def _noting_calls(path, model):
    def noted(batch):
        results = model(batch)
        with path.open("a") as notes:
            notes.write(f"{time.monotonic()} {len(batch)}\n")
        return results

    return noted
