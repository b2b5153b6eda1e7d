"""For Transformers: one row's answer so far, and the choice of its next token."""

import functools
import secrets
from typing import Any

from spark_gpu_bind.errors import DataError
from spark_gpu_bind.llm.engines import Generated
from spark_gpu_bind.llm.engines.grammar import pattern_of
from spark_gpu_bind.llm.prompts import Tokenizer
from spark_gpu_bind.llm.sampling import Sampling
from spark_gpu_bind.llm.schema import JsonSchema

_LAST_RESORT = 1e9  # taken from tokens outside top_k and the like, which a grammar may still need


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, ends: int | list[int] | None) -> None:
        self._tokenizer = tokenizer
        self.ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self.bytes_of = functools.cache(self._bytes_of)

    def text(self, tokens: list[int]) -> str:
        """As it reads after other tokens: some tokenizers drop a first one's space."""
        return self._decoded(self._anchor + tokens).removeprefix(self._decoded(self._anchor))

    def _decoded(self, tokens: list[int]) -> str:
        exactly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **exactly))

    def _bytes_of(self, token: int) -> bytes:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        if "\ufffd" not in (text := self.text([token])):
            return text.encode()
        name = self._tokenizer.convert_ids_to_tokens(token)  # it is part of a character
        if name.startswith("<0x"):
            return bytes.fromhex(name[3:5])
        alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
        return bytes(map(alphabet.__getitem__, name)) if alphabet.keys() >= set(name) else b""


class Decoding:
    def __init__(
        self, prompt: list[int], sampling: Sampling, schema: JsonSchema | None, words: Vocabulary
    ) -> None:
        import torch

        self.tokens, self._start = list(prompt), len(prompt)
        self.outcome: Generated | Exception | None = None
        self._sampling, self._words = sampling, words
        self._pattern, self._written = schema and pattern_of(schema), b""
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._random = torch.Generator().manual_seed(seed)

    def extend(self, scores: Any) -> None:
        """By one token, given the model's score for each. That may settle the `outcome`."""
        if scores.isnan().any():
            self.outcome = DataError("The model's scores are NaN. Try another `dtype`.")
            return
        preference = self._preference(scores)
        if not self._pattern:
            token = int(preference.argmax())
        else:
            token = next(filter(self._may_follow, map(int, _by_rank(preference))), -1)
            if token < 0:
                self.outcome = DataError(f"No token can continue the JSON {self._written!r:.200}.")
                return
            self._written += self._words.bytes_of(token)
        self.tokens.append(token)
        self.outcome = self._ending(self.tokens[self._start :])

    def _preference(self, scores: Any) -> Any:
        """With Gumbel noise, the best of any set of tokens is a fair sample of that set."""
        import torch
        import transformers

        asked, seen, scores = self._sampling, torch.tensor([self.tokens]), scores[None].double()
        if asked.repetition_penalty != 1:
            penalise = transformers.RepetitionPenaltyLogitsProcessor(asked.repetition_penalty)
            scores = penalise(seen, scores)
        if asked.presence_penalty or asked.frequency_penalty:
            counts = seen[0, self._start :].bincount(minlength=scores.shape[1])
            scores -= asked.presence_penalty * (counts > 0) + asked.frequency_penalty * counts
        if not asked.temperature:
            return scores[0]
        scores = likely = scores / asked.temperature
        if asked.min_p:
            likely = transformers.MinPLogitsWarper(asked.min_p)(seen, likely)
        if asked.top_k:
            likely = transformers.TopKLogitsWarper(asked.top_k)(seen, likely)
        if asked.top_p < 1:
            likely = transformers.TopPLogitsWarper(asked.top_p)(seen, likely)
        noise = torch.empty_like(scores).exponential_(generator=self._random).log()
        return (scores - noise - _LAST_RESORT * likely.isinf())[0]

    def _may_follow(self, token: int) -> bool:
        if token in self._words.ends:
            return self._is_whole()
        more = self._words.bytes_of(token)
        return bool(
            more and self._pattern and self._pattern.fullmatch(self._written + more, partial=True)
        )

    def _is_whole(self) -> bool:
        return bool(self._pattern and self._pattern.fullmatch(self._written))

    def _ending(self, answer: list[int]) -> Generated | None:
        count, stop = len(answer), self._sampling.stop
        if answer[-1] in self._words.ends:
            return Generated(self._words.text(answer[:-1]), count, "stop")
        if self._is_whole() and not self._written[-1:].isdigit():
            return Generated(self._words.text(answer), count, "stop")
        if stop or count == self._sampling.max_tokens:
            text = self._words.text(answer)
            if found := [text.index(each) for each in stop if each in text]:
                return Generated(text[: min(found)], count, "stop")
            if count == self._sampling.max_tokens:
                return Generated(text, count, "length")
        return None


def _by_rank(preference: Any) -> Any:
    yield preference.argmax()  # most often it may follow, and nothing need be sorted
    yield from preference.argsort(descending=True).numpy()
