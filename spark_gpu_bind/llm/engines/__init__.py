"""What an engine is, and which one a scorer asks for. To add one, name its class in `_ENGINES`."""

import hashlib
import os
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from pyspark import cloudpickle

from spark_gpu_bind import settings
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.inference.pace import MOST_CONCURRENCY
from spark_gpu_bind.llm.prompts import Tokenizer
from spark_gpu_bind.llm.sampling import Sampling
from spark_gpu_bind.llm.schema import JsonSchema

_ENGINES = {
    "vllm": "spark_gpu_bind.llm.engines.vllm_engine:VllmEngine",
    "transformers": "spark_gpu_bind.llm.engines.transformers_engine:TransformersEngine",
}
_VLLM_SEQUENCES, _TRANSFORMERS_ROWS = 1024, 32  # that each runs at once, on a large card
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
# As other libraries call ours. An engine would refuse them a minute later, or ignore them.
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens",
    "max_length": "max_tokens", "do_sample": "temperature", "system_prompt": "system",
    "schema": "returns", "batch_size": "concurrency", "sampling_params": "each setting by itself",
}  # fmt: skip


class Generated(NamedTuple):
    text: str
    tokens: int
    reason: str  # "stop" if the answer is whole, and "length" if it reached `max_tokens`


class Engine(Protocol):
    """Made, on the main thread, of the model's name, the device and the user's options."""

    tokenizer: Tokenizer
    context: int  # the most tokens of a prompt and its answer

    async def generate(
        self, prompt: list[int], sampling: Sampling, schema: JsonSchema | None
    ) -> Generated:
        """Called for many rows at once. Cancelling ends the work. Raises EngineError once dead."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class EngineChoice:
    model: str
    engine: str
    pickled_options: bytes  # as they were when the scorer was made
    concurrency: int

    @classmethod
    def of(cls, model: object, engine: str, options: Mapping[str, object]) -> "EngineChoice":
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model).strip()):
            raise SettingError(f"model is {model!r:.80}; give a name on the hub, or a folder.")
        # An executor has another working folder, and would take a relative path for a hub's name.
        if os.path.isdir(name := os.path.expanduser(name)):
            name = os.path.abspath(name)
        engine = settings.choice("engine", engine, list(_ENGINES))
        for other in options.keys() & _OTHER_NAMES.keys():
            raise SettingError(f"llm_udf has no `{other}`; pass {_OTHER_NAMES[other]}.")
        rows = _TRANSFORMERS_ROWS
        if engine == "vllm":  # with some in its queue, to start in the step in which others end
            rows = settings.count("max_num_seqs", options.get("max_num_seqs") or _VLLM_SEQUENCES)
            rows = min(rows + rows // 4, MOST_CONCURRENCY)
        pickled = cloudpickle.dumps(dict(sorted(options.items())))  # type: ignore[no-untyped-call]
        return cls(name, engine, pickled, rows)

    def key(self) -> str:
        """On an executor. A folder that was saved to again is another model."""
        paths = sorted(Path(self.model).glob("*")) if os.path.isdir(self.model) else []
        files = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.is_file()]
        named = repr((self.model, self.engine, files)).encode()
        return hashlib.sha256(named + self.pickled_options).hexdigest()

    def start(self, device: Device) -> Engine:
        if self.model.startswith(("/", ".")) and not os.path.exists(self.model):
            raise SettingError(
                f"This executor has no folder {self.model}. Put the model where every executor "
                "can read it, or give its name on the hub."
            )
        os.environ.update(_QUIET)
        options = cloudpickle.loads(self.pickled_options)
        engine: Engine = pkgutil.resolve_name(_ENGINES[self.engine])(self.model, device, options)
        return engine
