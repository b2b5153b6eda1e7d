"""A row's prompt or chat as tokens. A text that looks like a special token stays text."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from spark_gpu_bind.errors import DataError, SettingError

Tokenizer: TypeAlias = Any  # of Transformers
Message: TypeAlias = dict[str, Any]
_COLUMN = "Give a string column, or an array<struct<role: string, content: string>>"


@dataclass(frozen=True)
class Framing:
    """What goes around each prompt."""

    system: str | None
    template: bool | str
    template_options: Mapping[str, object]
    instruction: str = ""


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        special = sorted(added | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._fence = secrets.token_hex(8)  # around such a text, on its way through the template

    def tokens(self, prompt: object, framing: Framing) -> list[int]:
        """Raises DataError for a bad row, and SettingError where every row would be one."""
        if not isinstance(prompt, str | list):
            raise SettingError(f"A prompt is {prompt!r:.80}. {_COLUMN}.")
        own = framing.template if isinstance(framing.template, str) else None
        if own or (framing.template and self._tokenizer.chat_template):
            return self._of_chat(_messages(prompt, framing), own, framing.template_options)
        if framing.system is not None or not isinstance(prompt, str):
            raise SettingError(
                "A chat or a `system` prompt needs a chat template, and none is in use. Choose an "
                "instruction-tuned model, pass `chat_template`, or give plain prompts."
            )
        # Whoever turns the template off writes its special tokens into the prompt.
        tokens = self._encoded(prompt, special=not framing.template)
        start = [
            token for token in self._tokenizer.encode("") if token == self._tokenizer.bos_token_id
        ]
        return tokens if tokens[:1] == start else start + tokens

    def _of_chat(
        self, messages: list[Message], template: str | None, options: Mapping[str, object]
    ) -> list[int]:
        def fenced(found: re.Match[str]) -> str:
            return f"{self._fence}{found[0]}{self._fence}"

        messages = [m | {"content": self._special.sub(fenced, m["content"])} for m in messages]
        continues = messages[-1]["role"] == "assistant"
        text = self._tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=not continues,
            continue_final_message=continues, **options,
        )  # fmt: skip
        parts = enumerate(text.split(self._fence))
        return [token for n, part in parts for token in self._encoded(part, special=n % 2 == 0)]

    def _encoded(self, text: str, special: bool) -> list[int]:
        exactly = {"add_special_tokens": False, "truncation": False, "verbose": False}
        return list(self._tokenizer.encode(text, split_special_tokens=not special, **exactly))


def _messages(prompt: str | list[object], framing: Framing) -> list[Message]:
    """A chat's own system message follows `system`."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = list(map(_message, chat))
    if not messages:
        raise DataError("The chat has no messages.")
    if framing.system is not None:
        own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([framing.system, *own])})
    if framing.instruction:
        if messages[-1]["role"] == "assistant":
            raise DataError("With `returns` or `choices`, a chat cannot end with the assistant.")
        messages[-1]["content"] += f"\n\n{framing.instruction}"
    return messages


def _message(given: object) -> Message:
    """From a struct, or from a map, which Arrow gives as pairs."""
    if given is not None and not isinstance(given, dict | list):
        raise SettingError(f"A chat's message is {given!r:.80}. {_COLUMN}.")
    message = {name: value for name, value in dict(given or {}).items() if value is not None}
    if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
        raise DataError(f"A message needs a `role` and a `content`, both texts: {given!r:.200}")
    return message
