"""vLLM, whose engine is a child process on all of the task's GPUs."""

import dataclasses
import itertools
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from spark_gpu_bind.binding import cache
from spark_gpu_bind.binding.assignment import Device, assignment
from spark_gpu_bind.data.formats import import_library
from spark_gpu_bind.errors import (
    EngineError,
    GpuMemoryError,
    NoGpuError,
    ScoringError,
    SettingError,
    did_you_mean,
)
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.sampling.cards import Cards
from spark_gpu_bind.llm.engines import Generated
from spark_gpu_bind.llm.engines.vllm_worker import STORE, MeetsInAFile
from spark_gpu_bind.llm.sampling import Sampling
from spark_gpu_bind.llm.schema import JsonSchema

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it would connect outward to find an address
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads, and may have a context
}
_MOST_SHARE, _LEAST_SHARE, _SPARE_SHARE, _CONTEXT_BYTES = 0.92, 0.05, 0.04, 1 << 30
_PARALLELISM = {"tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"}
_LOG_LINES, _LINE_CHARACTERS = 12, 600


class VllmEngine:
    def __init__(self, model: str, device: Device, options: Mapping[str, object]) -> None:
        os.environ.update(_VARIABLES)
        os.environ[STORE] = f"{executor_folder().path}/vllm-{secrets.token_hex(8)}.store"
        self._errors, self._numbers = _error_log(), itertools.count()
        remedy = "Install spark-gpu-bind[vllm] on the executors, or pass engine='transformers'."
        self._vllm = import_library("vllm", remedy)
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        if current_platform.device_type != (wanted := "cuda" if device.is_gpu else "cpu"):
            raise NoGpuError(
                f"This build of vLLM cannot run on the task's device, {wanted}. Install one that "
                "can, or pass engine='transformers'."
            )
        known = [field.name for field in dataclasses.fields(self._vllm.AsyncEngineArgs)]
        for name in options.keys() - known:
            raise SettingError(f"Neither llm_udf nor vLLM has `{name}`.{did_you_mean(name, known)}")
        arguments = self._vllm.AsyncEngineArgs(
            model=model, **(_defaults(device, options) | dict(options))
        )
        try:  # in this context, its defaults are for throughput
            self._engine = AsyncLLM.from_engine_args(
                arguments, usage_context=UsageContext.LLM_CLASS
            )
        except Exception as error:
            raise ScoringError(f"vLLM did not start. {self._in_its_words(error)}") from error
        self.tokenizer = self._engine.get_tokenizer()
        self.context: int = self._engine.model_config.max_model_len

    async def generate(
        self, prompt: list[int], sampling: Sampling, schema: JsonSchema | None
    ) -> Generated:
        kinds = self._vllm.sampling_params
        asked = kinds.SamplingParams(
            **vars(sampling) | {"stop": list(sampling.stop)},
            output_kind=kinds.RequestOutputKind.FINAL_ONLY,
            structured_outputs=schema and kinds.StructuredOutputsParams(json=schema),
            skip_clone=True,
        )
        tokens, name = self._vllm.inputs.tokens_input(prompt), str(next(self._numbers))
        try:
            outputs = [output async for output in self._engine.generate(tokens, asked, name)]
        except Exception as error:
            if self._engine.errored:
                raise EngineError(f"vLLM's engine died. {self._in_its_words(error)}") from None
            raise error.__cause__ or error from None
        answer = outputs[-1].outputs[0]
        return Generated(answer.text, len(answer.token_ids), answer.finish_reason)

    def close(self) -> None:
        self._engine.shutdown()

    def _in_its_words(self, error: Exception) -> str:
        """Its errors only point to the log, where the child has written the cause."""
        logged = self._errors.read_text(errors="replace").splitlines()
        lines = [line[:_LINE_CHARACTERS] for line in logged if line[:1].strip()]
        causes = [line for line in dict.fromkeys(lines) if not line.startswith("Traceback")]
        return "\n".join([f"{type(error).__name__}: {error}", *causes[-_LOG_LINES:]])


def _defaults(device: Device, options: Mapping[str, object]) -> dict[str, object]:
    gpus = assignment().devices if device.is_gpu else ()
    defaults: dict[str, object] = {
        "max_model_len": -1,  # the model's, or as much as fits
        "seed": secrets.randbits(31),  # or every GPU would draw the same samples
        "tokenizer_mode": "hf",
        "disable_log_stats": True,
        "worker_extension_cls": f"{MeetsInAFile.__module__}.{MeetsInAFile.__name__}",
        # With free whitespace, a model can write nothing else until it is cut off.
        "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
    }
    if gpus and _PARALLELISM.isdisjoint(options):
        defaults["tensor_parallel_size"] = len(gpus)
    if gpus and "gpu_memory_utilization" not in options:
        cache.of_process.shrink_to(0)  # idle models, since the engine will take what is free
        defaults["gpu_memory_utilization"] = min(map(_free_share, gpus))
    return defaults


def _free_share(gpu: Device) -> float:
    """vLLM refuses to start unless its share of the whole card is free."""
    if (memory := Cards().memory(gpu.uuid)) is None:
        return _MOST_SHARE
    share = (memory.total - memory.used - _CONTEXT_BYTES) / memory.total - _SPARE_SHARE
    if share < _LEAST_SHARE:
        raise GpuMemoryError(
            f"{gpu.name} has only {memory.total - memory.used >> 20} MiB free for vLLM. Free the "
            "card. If a query has two language models, give each a `gpu_memory_utilization`."
        )
    return min(share, _MOST_SHARE)


def _error_log() -> Path:
    """Has vLLM's processes log their errors to a file too, unless the user has set up its logs."""
    log = executor_folder().path / f"vllm-{os.getpid()}.log"
    log.write_text("")
    shown = {"class": "logging.StreamHandler"}
    kept = {"class": "logging.FileHandler", "filename": str(log), "level": "ERROR"}
    logger = {"level": os.getenv("VLLM_LOGGING_LEVEL", "INFO").upper(), "propagate": False}
    config = {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"shown": shown, "kept": kept},
    }
    config["loggers"] = {"vllm": logger | {"handlers": ["shown", "kept"]}}
    log.with_suffix(".json").write_text(json.dumps(config))
    if os.getenv("VLLM_CONFIGURE_LOGGING") != "0":
        os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(log.with_suffix(".json")))
    return log
