"""What one `llm_udf` asks of an engine for each row, and the Scorer that asks it."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pyspark import TaskContext

from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.formats import NumpyFormat
from spark_gpu_bind.errors import DataError, ScoringError, SettingError
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.inference.arguments import Arguments
from spark_gpu_bind.inference.calls import count_tokens
from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.llm import sampling
from spark_gpu_bind.llm.engines import EngineChoice
from spark_gpu_bind.llm.prompts import Encoder, Framing
from spark_gpu_bind.llm.sampling import Sampling
from spark_gpu_bind.llm.schema import Form

DETAILS = {"prompt_tokens": "integer", "answer_tokens": "integer", "stop_reason": "string"}
_QUERIES_ON_RECORD = 256  # since a stream is a new query for each of its batches


@dataclass(frozen=True)
class Question:
    framing: Framing
    settings: Mapping[str, object]
    form: Form | None = None
    details: bool = False
    keep_cut_off: bool = False

    def sampling(self, of_row: object) -> Sampling:
        if of_row is not None and not isinstance(of_row, dict):
            raise SettingError(
                f"The second column is {of_row!r:.80}. Give a struct of sampling settings there, "
                "or join several columns into one prompt with format_string."
            )
        sampling.require_known(of_row or {})
        try:
            chosen = Sampling.of({**self.settings, **sampling.checked(of_row or {})})
        except SettingError as error:
            raise DataError(str(error)) from None
        if chosen.stop and self.form:
            raise SettingError("`stop` would cut the JSON of `returns` or `choices`. Leave it out.")
        return chosen


def start(choice: EngineChoice, device: Device) -> Iterator[Callable[..., object]]:
    """The `load` of every language model."""
    engine = choice.start(device)
    encoder = Encoder(engine.tokenizer, engine.context)

    async def answer(question: Question, prompt: object, of_row: object = None) -> object:
        if prompt is None:
            return None
        asked, form = question.sampling(of_row), question.form
        tokens = encoder.tokens(prompt, question.framing)
        possible = asked.for_prompt(tokens, engine.context)
        text, count, reason = await engine.generate(tokens, possible, form.schema if form else None)
        count_tokens(len(tokens), count)
        if reason != "stop" and not (reason == "length" and question.keep_cut_off):
            remedy = (
                "Raise `max_tokens`"
                if possible.max_tokens == asked.max_tokens
                else "Shorten the prompt"
            )
            cause = remedy if reason == "length" else f"The engine's reason is {reason!r}"
            raise DataError(
                f"The answer was cut off after {count} tokens. {cause}. It began {text!r:.200}"
            )
        value = form.read(text) if form else text
        return (value, len(tokens), count, reason) if question.details else value

    yield answer
    engine.close()


@dataclass
class LlmScorer(UserModel):
    """Its `key` is the engine's, so the loaded model is told the question with each row."""

    choice: EngineChoice = field(kw_only=True)
    question: Question = field(kw_only=True)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.key = self.choice.key()
        task = TaskContext.get()
        query = task and task.getLocalProperty("spark.sql.execution.id")
        if query and os.path.isdir(self.choice.model):
            self._require_one_version(int(query))

    def _require_one_version(self, query: int) -> None:
        """A folder's key follows its files, so later tasks would load what was saved meanwhile."""
        folder, name = executor_folder(), hashlib.sha256(repr(self.choice).encode()).hexdigest()
        record, now = folder.path / f"{name}.{query % _QUERIES_ON_RECORD}", f"{query} {self.key}"
        with folder.locked("versions"):
            earlier = record.read_text() if record.exists() else ""
            if earlier.startswith(f"{query} ") and earlier != now:
                raise ScoringError(
                    f"The files in {self.choice.model} changed during this query, which would mix "
                    "two models' answers. Save each version to a new folder, and run it again."
                )
            record.write_text(now)

    def name_columns(self, count: int) -> Sequence[str]:
        if count not in (1, 2):
            raise SettingError(
                "A language model takes a column of prompts, and may take a struct of sampling "
                "settings. Join several columns into one prompt with format_string."
            )
        return super().name_columns(count)

    def call(self, model: Callable[..., object], batch: Arguments, target: NumpyFormat) -> object:
        return model(self.question, *batch.values)
