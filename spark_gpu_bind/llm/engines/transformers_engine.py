"""Transformers' models, a token at a time for a batch that rows join and leave.

Its own `generate` waits for a batch's longest answer, and has one seed and no grammar.
"""

import asyncio
import inspect
from collections.abc import Mapping
from typing import Any

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.formats import TorchFormat, import_library
from spark_gpu_bind.devices.out_of_memory import is_out_of_memory
from spark_gpu_bind.errors import DataError, EngineError, SettingError
from spark_gpu_bind.inference import failures
from spark_gpu_bind.llm.engines import Generated
from spark_gpu_bind.llm.engines.decoding import Decoding, Vocabulary
from spark_gpu_bind.llm.sampling import Sampling
from spark_gpu_bind.llm.schema import JsonSchema

_BATCH_TOKENS = 1 << 15  # with padding, as a batch starts
_FOR_THE_TOKENIZER = {
    "revision",
    "token",
    "trust_remote_code",
    "cache_dir",
    "local_files_only",
    "subfolder",
}


class TransformersEngine:
    def __init__(self, model: str, device: Device, options: Mapping[str, object]) -> None:
        self._torch = TorchFormat(device).library
        library = import_library("transformers", "Install spark-gpu-bind[transformers] there.")
        for name in options.keys() & vars(library.GenerationConfig()).keys():
            raise SettingError(f"`{name}` is a setting of `generate`, which llm_udf does not use.")
        shared = {name: options[name] for name in options.keys() & _FOR_THE_TOKENIZER}
        self.tokenizer = library.AutoTokenizer.from_pretrained(model, **shared)
        options = {"dtype": "auto" if device.is_gpu else "float32", **options}
        self._model, loading = library.AutoModelForCausalLM.from_pretrained(
            model, **options, output_loading_info=True
        )
        self._model.eval()
        self._cache_name = _cache_name(self._model)
        if missing := sorted(loading["missing_keys"]):  # Transformers fills them at random
            raise SettingError(
                f"{model} has no weights for {', '.join(missing[:3])}. Choose a model that was "
                "trained to write text. For a classifier or an encoder, use predict_udf."
            )
        if "device_map" not in options:
            self._model.to(str(device))
        elif device.is_gpu and not all(each.is_cuda for each in self._model.parameters()):
            raise SettingError("`device_map` left part of the model off the task's GPUs.")
        config = self._model.config.get_text_config()
        self.context: int = getattr(
            config, "max_position_embeddings", self.tokenizer.model_max_length
        )
        # Past this length, models such as Phi-3 encode all positions of a batch in another way.
        rope = getattr(config, "rope_parameters", None) or {}
        self._short: int = rope.get("original_max_position_embeddings") or self.context
        self._vocabulary = Vocabulary(self.tokenizer, self._model.generation_config.eos_token_id)
        self._rows: dict[Decoding, asyncio.Future[Generated]] = {}  # in the order of their arrival
        self._batch: list[Decoding] = []  # those in the cache
        self._cache: Any = None
        self._most_tokens = _BATCH_TOKENS
        self._worker: asyncio.Task[None] | None = None

    async def generate(
        self, prompt: list[int], sampling: Sampling, schema: JsonSchema | None
    ) -> Generated:
        row = Decoding(prompt, sampling, schema, self._vocabulary)
        self._rows[row] = asyncio.get_running_loop().create_future()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await self._rows[row]
        finally:
            del self._rows[row]

    def close(self) -> None:
        self._model = self._cache = None
        self._torch.cuda.empty_cache()

    async def _work(self) -> None:
        while rows := [row for row, answer in self._rows.items() if not answer.done()]:
            try:
                await asyncio.to_thread(self._step, rows)
            except Exception as error:
                for row in rows:
                    row.outcome = EngineError(f"Transformers failed. {failures.message(error)}")
            for row, answer in self._rows.items():
                if isinstance(row.outcome, Exception) and not answer.done():
                    answer.set_exception(row.outcome)
                elif isinstance(row.outcome, Generated) and not answer.done():
                    answer.set_result(row.outcome)
        self._batch, self._cache = [], None

    def _step(self, rows: list[Decoding]) -> None:
        is_short = len(rows[0].tokens) <= self._short
        rows = [row for row in rows if (len(row.tokens) <= self._short) == is_short]
        # A row that has just become long has a short one's cache, so it is read again.
        going_on = [r for r in self._batch if r in rows and len(r.tokens) != self._short + 1]
        batch = self._fitting(rows)
        # Rows join by reading the whole batch again, which any model can do. So they wait until
        # that at most doubles the work.
        afresh = len(batch) >= 2 * len(going_on) or self._cache.get_seq_length() >= self.context
        batch = batch if afresh else going_on
        try:
            with self._torch.inference_mode():
                scores = self._scores(batch, afresh)
                for row, own in zip(batch, scores.float().cpu(), strict=True):
                    row.extend(own)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._batch, self._cache = [], None
            if len(batch) == 1:
                batch[0].outcome = DataError("The prompt is too long for the GPU's free memory.")
            else:
                self._most_tokens = len(batch) * max(len(row.tokens) for row in batch) // 2

    def _fitting(self, rows: list[Decoding]) -> list[Decoding]:
        longest = 0
        for count, row in enumerate(rows):
            if count and (count + 1) * max(longest, len(row.tokens)) > self._most_tokens:
                return rows[:count]
            longest = max(longest, len(row.tokens))
        return rows

    def _scores(self, batch: list[Decoding], afresh: bool) -> Any:
        """Of each row's next token. Rows are padded on the left."""
        torch, device = self._torch, self._model.device
        lengths = [len(row.tokens) for row in batch]
        if afresh:
            self._cache, width = None, max(lengths)
            new = [[0] * (width - len(row.tokens)) + row.tokens for row in batch]
        else:
            if batch != self._batch:
                self._cache.reorder_cache(torch.tensor([self._batch.index(row) for row in batch]))
            new, width = [row.tokens[-1:] for row in batch], self._cache.get_seq_length() + 1
        places = (torch.arange(width) - width + torch.tensor(lengths)[:, None]).to(device)
        output = self._model(
            input_ids=torch.tensor(new, device=device), attention_mask=(places >= 0).long(),
            position_ids=places.clamp(min=0)[:, -len(new[0]) :], use_cache=True, logits_to_keep=1,
            **{self._cache_name: self._cache},
        )  # fmt: skip
        self._batch, self._cache = batch, getattr(output, self._cache_name, None)
        if self._cache is None:
            raise _cannot_run(self._model)
        return output.logits[:, -1]


def _cache_name(model: Any) -> str:
    """A model silently ignores the keywords that it does not name."""
    names = inspect.signature(model.forward).parameters.keys()
    if "position_ids" not in names or names.isdisjoint(("cache", "past_key_values")):
        raise _cannot_run(model)
    return "cache" if "cache" in names else "past_key_values"


def _cannot_run(model: object) -> SettingError:
    return SettingError(
        f"engine='transformers' cannot run a {type(model).__name__}: it needs a decoder-only model "
        "that takes positions and a cache. Try engine='vllm', or use predict_udf."
    )
