"""From text to tokens, from tokens to a simulated request, and back to text."""

import re
from collections.abc import Iterable
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any
from zlib import crc32

from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.request import Request
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.distributions import draw_count
from pdsim.serve.tickets import Ask
from pdsim.workloads import PrefixIndex

_PIECE = re.compile(r"\w{1,12}|[^\w\s]")
# Each is one token to common tokenizers, so a client that counts the answer again agrees.
_WORDS = re.findall(
    r" \w+",
    " the a of to and in is it that for on with as at by from this be or an page token rank queue"
    " batch cache stream link room slot layer head",
)
_REMEMBERED_TOKENS = 8_000_000


def text_of(tokens: Iterable[int]) -> str:
    return "".join([_WORDS[token % len(_WORDS)] for token in tokens])


class Tokenizer:
    """A tokenizer.json if there is one. Otherwise a word or a punctuation mark is a token."""

    def __init__(self, deployment: Deployment, path: Path | None) -> None:
        self._model = model = deployment.model
        if path is None and model.path and Path(model.path, "tokenizer.json").is_file():
            path = Path(model.path)
        self._real = None if path is None else _load(path)

    def encode(self, text: str) -> list[int]:
        """It may stop early, once the text is known not to fit the context."""
        if self._real:
            return list(self._real.encode(text).ids)
        pieces = islice(_PIECE.finditer(text), self._model.context_length + 1)
        return [crc32(piece[0].encode()) % self._model.vocab_size for piece in pieces]


def _load(path: Path) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise InputError(f"reading {path} needs tokenizers: pip install tokenizers") from None
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # it raises nothing narrower
        raise InputError(f"cannot read the tokenizer {file}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Requests:
    """Numbers requests from 0, and lets prompts with equal openings share the prefix cache."""

    def __init__(self, deployment: Deployment) -> None:
        self._model = deployment.model
        self._scenario = deployment.scenario
        self._ids = count()
        self._index = PrefixIndex()
        self._first_stream = self._indexed_tokens = 0

    def make(self, ask: Ask) -> Request:
        if self._indexed_tokens > _REMEMBERED_TOKENS:
            self._first_stream += self._index.fresh_stream()
            self._index, self._indexed_tokens = PrefixIndex(), 0
        tokens, model = ask.token_ids, self._model
        self._indexed_tokens += len(tokens)
        request = Request(
            id=next(self._ids),
            spans=tuple((self._first_stream + one, end) for one, end in self._index.spans(tokens)),
            input_tokens=len(tokens),
            output_tokens=1,
            max_new_tokens=1,
            samples=ask.samples,
            input_ids=tuple(token % model.vocab_size for token in tokens) if model.is_toy else None,
        )
        return self.with_lengths(request, ask)

    def with_lengths(self, request: Request, ask: Ask) -> Request:
        """The model stops where the scenario's `workload.output_tokens` says."""
        random = Random(f"{self._scenario.seed}/serve/{request.id}")
        stop = draw_count(self._scenario.workload.output_tokens, random)
        room = self._model.context_length - request.input_tokens
        # A prefill always samples a token, even one that nobody is given.
        limit = min(stop, room) if ask.max_new_tokens is None else max(1, ask.max_new_tokens)
        stop = limit + 1 if ask.ignore_eos else stop
        return replace(request, output_tokens=stop, max_new_tokens=limit)
