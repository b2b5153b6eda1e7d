"""A row's prompt or chat as tokens. A text that looks like a special token stays text."""

import itertools
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from spark_gpu_bind.errors import DataError, SettingError

Tokenizer: TypeAlias = Any  # of Transformers
Message: TypeAlias = dict[str, Any]
_COLUMN = "Give a string column, or an array<struct<role: string, content: string>>"
_ROLES = {"system", "user", "assistant", "tool"}
_PIECE_CHARACTERS, _MANY_CHARACTERS_FOR_A_TOKEN = 1 << 15, 8


@dataclass(frozen=True)
class Framing:
    """What goes around each prompt."""

    system: str | None
    template: bool | str
    template_options: Mapping[str, object]
    instruction: str = ""


class Encoder:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        added = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        special = sorted(added | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._fence = secrets.token_hex(8)  # around such a text, on its way through the template

    def tokens(self, prompt: object, framing: Framing) -> list[int]:
        """Raises DataError for a bad row, and SettingError where every row would be one."""
        if not (tokens := self._framed(prompt, framing)):
            raise DataError("The prompt is empty, so the model has nothing to continue.")
        if len(tokens) >= self._context:
            raise self._too_long(str(len(tokens)))
        return tokens

    def _framed(self, prompt: object, framing: Framing) -> list[int]:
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
        self._refuse_if_huge(prompt)
        # Whoever turns the template off writes its special tokens into the prompt.
        tokens = self._encoded(prompt, special=not framing.template)
        start = [
            token for token in self._tokenizer.encode("") if token == self._tokenizer.bos_token_id
        ]
        return tokens if tokens[:1] == start else start + tokens

    def _of_chat(
        self, messages: list[Message], template: str | None, options: Mapping[str, object]
    ) -> list[int]:
        def rendered(messages: list[Message]) -> str:
            continues = messages[-1]["role"] == "assistant"
            return str(self._tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options,
                add_generation_prompt=not continues, continue_final_message=continues,
            ))  # fmt: skip

        messages = list(map(self._fenced, messages))
        # Many templates skip a role that they do not know, and say nothing.
        marked = [m | {"content": f"{self._fence}x{n}x"} for n, m in enumerate(messages)]
        outline = rendered(marked)
        if lost := [m["role"] for m in marked if m["content"] not in outline]:
            raise DataError(
                f"The chat template leaves out the message whose role is {lost[0]!r:.80}. Use the "
                "roles that this model knows, most often 'user' and 'assistant'."
            )
        parts = rendered(messages).split(self._fence)
        parts[1::2] = (bytes.fromhex(part).decode() for part in parts[1::2])
        self._refuse_if_huge("".join(parts))
        encoded = (self._encoded(part, special=n % 2 == 0) for n, part in enumerate(parts))
        return list(itertools.chain.from_iterable(encoded))

    def _fenced(self, value: Any) -> Any:
        """In hex, since a template that cuts a text at such a token would cut its fence off."""
        if isinstance(value, dict):
            return {name: self._fenced(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._fenced, value))
        if not isinstance(value, str):
            return value
        fence = self._fence
        return self._special.sub(lambda found: f"{fence}{found[0].encode().hex()}{fence}", value)

    def _refuse_if_huge(self, text: str) -> None:
        """All of its tokens could take gigabytes, and hold up every other row for a minute."""
        if len(text) > _MANY_CHARACTERS_FOR_A_TOKEN * self._context:
            starts = range(0, len(text), _PIECE_CHARACTERS)
            counts = (len(self._encoded(text[n : n + _PIECE_CHARACTERS], True)) for n in starts)
            # Twice, since pieces can have more tokens than the whole.
            if any(count > 2 * self._context for count in itertools.accumulate(counts)):
                raise self._too_long(f"more than {2 * self._context}")

    def _too_long(self, count: str) -> DataError:
        return DataError(
            f"The prompt is too long: it has {count} tokens, and the model takes "
            f"{self._context} with its answer. Split it, or use a model with a longer context."
        )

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
    if (role := message["role"].strip().lower()) in _ROLES:
        message["role"] = role
    return message
