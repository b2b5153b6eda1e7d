"""`llm_udf`: its arguments, checked on the driver, which imports no engine."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import SparkSession
from pyspark.sql.types import DataType, StructType

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.inference.column_function import plain_name
from spark_gpu_bind.inference.predict import PredictUdf, predict_udf
from spark_gpu_bind.inference.user_model import UserModel
from spark_gpu_bind.llm import sampling
from spark_gpu_bind.llm.engines import EngineChoice
from spark_gpu_bind.llm.prompts import Framing
from spark_gpu_bind.llm.question import DETAILS, LlmScorer, Question, start
from spark_gpu_bind.llm.schema import Form
from spark_gpu_bind.spark.arrow_types import arrow_type


def llm_udf(
    model: str | os.PathLike[str],
    returns: str | DataType = "string",
    *,
    engine: str = "vllm",
    device: str = "cuda",
    system: str | None = None,
    choices: Sequence[str] | None = None,
    max_tokens: int = sampling.DEFAULT_MAX_TOKENS,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    details: bool = False,
    keep_cut_off: bool = False,
    chat_template: bool | str = True,
    template_options: Mapping[str, object] | None = None,
    concurrency: int | None = None,
    timeout: float | None = None,
    max_error_share: float | None = None,
    merge_partitions: bool = True,
    name: str | None = None,
    **engine_options: object,
) -> PredictUdf:
    """Make a column function that answers each row's prompt with a language model.

    It takes a string column, or a chat as an array of structs with `role` and `content`. A second
    column may be a struct of sampling settings for each row. A null prompt gives a null. A prompt
    that is too long, and an answer that is cut off or misses `returns`, make a bad row.

    Args:
        model: A name on the Hugging Face hub, or a folder that every executor has.
        returns: The Spark type of the answer. The model writes any but "string" as JSON.
        engine: "vllm", or "transformers", which is slower and also runs on CPUs.
        device: "cuda", or "cpu" to answer without a GPU.
        system: The system prompt.
        choices: Texts, of which the answer must be one.
        max_tokens: The most tokens of an answer. The model's context may leave room for fewer.
        temperature: By default 0, for the likeliest token; or 1 beside `top_p`, `top_k` or `min_p`.
        top_p: Sample among the likeliest tokens that have this probability together.
        top_k: Sample among this many of the likeliest tokens.
        min_p: Sample among tokens with at least this share of the likeliest one's probability.
        repetition_penalty: Above 1, makes the tokens of the prompt and the answer less likely.
        presence_penalty: From -2 to 2, taken from the score of each token that the answer has.
        frequency_penalty: The same, for each time that the answer has the token.
        stop: Texts that end the answer, and are left out of it.
        seed: With it, equal prompts ask for equal samples, in any task and in its retry.
        details: Give a struct of `answer`, `prompt_tokens`, `answer_tokens` and `stop_reason`.
        keep_cut_off: With `details`, keep a text that was cut off. Its `stop_reason` is "length".
        chat_template: False sends prompts as they are. A text replaces the model's own template.
        template_options: Variables for the template. `enable_thinking` is false unless it is given.
        concurrency: The rows in flight for each engine. By default a little more than it can run.
        timeout: The seconds after which a row in flight is cancelled, and is bad.
        max_error_share: As for `predict_udf`.
        merge_partitions: As for `predict_udf`.
        name: As for `predict_udf`. By default, the last part of `model`.
        engine_options: For vLLM's `AsyncEngineArgs`, or for Transformers' `from_pretrained`.

    Returns:
        The function, as from `predict_udf`.

    Raises:
        SettingError: An argument is not valid.
    """
    choice = EngineChoice.of(model, engine, engine_options)
    if not (system is None or isinstance(system, str)):
        raise SettingError(f"system is {system!r:.80}; use a text.")
    is_list = isinstance(choices, list | tuple) and all(isinstance(each, str) for each in choices)
    if choices is not None and not (is_list and choices):
        raise SettingError(f"choices is {choices!r:.80}; use a list of texts.")
    if not (isinstance(chat_template, bool) or "{" in str(chat_template)):
        raise SettingError(f"chat_template is {chat_template!r:.80}; use False, or a Jinja text.")
    chosen = {
        "max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k,
        "min_p": min_p, "repetition_penalty": repetition_penalty, "stop": stop, "seed": seed,
        "presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty,
    }  # fmt: skip
    question = Question(
        Framing(system, chat_template, {"enable_thinking": False, **(template_options or {})}),
        sampling.checked(chosen),
        details=settings.flag("details", details),
        keep_cut_off=settings.flag("keep_cut_off", keep_cut_off),
    )
    if question.keep_cut_off and not question.details:
        raise SettingError(
            "keep_cut_off needs details=True, which tells the answers that were cut."
        )
    plain = predict_udf(
        functools.partial(start, choice), returns, device=device, shared=True, each_row=True,
        concurrency=choice.concurrency if concurrency is None else concurrency, timeout=timeout,
        max_error_share=max_error_share, merge_partitions=merge_partitions,
        name=plain_name(os.path.basename(choice.model)) or "model" if name is None else name,
    )  # fmt: skip
    plain = replace(plain, pace=replace(plain.pace, engine_room=choice.concurrency))
    return _LlmUdf(**vars(plain), choice=choice, question=question, choices=tuple(choices or ()))


@dataclass(frozen=True)
class _LlmUdf(PredictUdf):
    choice: EngineChoice = field(kw_only=True)
    question: Question = field(kw_only=True)
    choices: tuple[str, ...] = ()

    def _scorer(
        self, spark: SparkSession, titles: Sequence[str] | None
    ) -> tuple[UserModel, DataType]:
        plain, returns = super()._scorer(spark, titles)
        question = self.question
        if form := Form.of(returns, self.choices):
            if question.keep_cut_off:
                raise SettingError("keep_cut_off is for free text: JSON that was cut has no value.")
            framing = replace(question.framing, instruction=form.instruction)
            (question := replace(question, form=form, framing=framing)).sampling(None)
        if question.details:
            returns = StructType().add("answer", returns)
            for name, kind in DETAILS.items():
                returns = returns.add(name, kind)
        fields = vars(plain) | {"returns": arrow_type(returns)}
        return LlmScorer(**fields, choice=self.choice, question=question), returns
