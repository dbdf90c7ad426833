"""The request bodies of SGLang's and OpenAI's APIs. Fields that change no timing are ignored."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar
from uuid import uuid4

import msgspec
from msgspec import Meta, Struct

from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_SAMPLES
from pdsim.serve.prompts import Tokenizer
from pdsim.serve.tickets import Ask

T = TypeVar("T")

Positive = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
TokenIds = list[Annotated[int, Meta(ge=0, lt=2**31)]]


class Sampling(Struct):
    max_new_tokens: Whole | None = 128
    ignore_eos: bool | None = None
    n: Positive | None = None


class Body(Struct, kw_only=True):
    stream: bool | None = None
    rid: str | list[str] | None = None
    bootstrap_room: Whole | list[Whole] | None = None
    bootstrap_port: int | list[int | None] | None = None

    def prompts(self) -> Sequence[str | list[int]]:
        raise NotImplementedError

    def sampling(self, count: int) -> list[Sampling]:
        raise NotImplementedError

    def asks(self, tokenizer: Tokenizer, context_length: int) -> list[Ask]:
        prompts = self.prompts()
        if len(prompts) > MAX_SAMPLES:
            raise InputError(f"one call may ask for {MAX_SAMPLES} answers at most")
        count, sampling = len(prompts), self.sampling(len(prompts))
        if sum(each.n or 1 for each in sampling) > MAX_SAMPLES:
            raise InputError(f"one call may ask for {MAX_SAMPLES} answers at most")
        names = _for_each("rid", self.rid, count)
        rooms = _for_each("bootstrap_room", self.bootstrap_room, count)
        ports = _for_each("bootstrap_port", self.bootstrap_port, count)
        if isinstance(self.rid, str) and self.rid and count > 1:
            names = [f"{self.rid}_{index}" for index in range(count)]
        if isinstance(self.bootstrap_room, int):
            rooms = [self.bootstrap_room + index for index in range(count)]
        asks = []
        for prompt, keys, name, room, port in zip(
            prompts, sampling, names, rooms, ports, strict=True
        ):
            tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            _check_length(len(tokens), keys.max_new_tokens or 1, context_length)
            limit, ignore_eos = keys.max_new_tokens, bool(keys.ignore_eos)
            asks.append(
                Ask(name or uuid4().hex, tokens, limit, ignore_eos, keys.n or 1, room, port)
            )
        return asks


class GenerateBody(Body, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: Sampling | list[Sampling] | None = None

    @property
    def is_batch(self) -> bool:
        given = self.input_ids[0] if self.input_ids else self.text
        return isinstance(given, list) or (self.sampling(1)[0].n or 1) > 1

    def prompts(self) -> Sequence[str | list[int]]:
        if (self.text is None) == (self.input_ids is None):
            raise InputError("give either `text` or `input_ids`")
        if self.text is None:
            return _prompts("input_ids", self.input_ids or [])
        return _prompts("text", self.text)

    def sampling(self, count: int) -> list[Sampling]:
        return _for_each("sampling_params", self.sampling_params or Sampling(), count)


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAIBody(Body, kw_only=True):
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    ignore_eos: bool | None = None
    n: Positive | None = None
    stream_options: StreamOptions | None = None

    def sampling(self, count: int) -> list[Sampling]:
        limit = self.max_completion_tokens or self.max_tokens
        return [Sampling(limit, self.ignore_eos, self.n)] * count


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Positive | None = 16

    def prompts(self) -> Sequence[str | list[int]]:
        return _prompts("prompt", self.prompt)


class Part(Struct):
    text: str = ""


class ChatMessage(Struct):
    role: str
    content: str | list[Part] | None = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]

    def prompts(self) -> Sequence[str | list[int]]:
        lines = []
        for message in self.messages:
            content = message.content or ""
            text = content if isinstance(content, str) else " ".join(each.text for each in content)
            lines.append(f"{message.role}: {text}\n")
        return ["".join(lines) + "assistant:"]


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None


def _prompts(key: str, given: str | list[Any]) -> Sequence[str | list[int]]:
    """One prompt or several, each as text or as tokens."""
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    try:
        return msgspec.convert([given] if is_one else given, list[str | TokenIds])
    except msgspec.ValidationError:
        raise InputError(f"`{key}` must be text, token ids, or a list of either") from None


def _for_each(key: str, given: Any, count: int) -> list[Any]:
    """A router may list one for every sample, of which each prompt's first counts."""
    if not isinstance(given, list):
        return [given] * count
    if not given or len(given) % count:
        raise InputError(f"`{key}` has {len(given)} entries for {count} prompts")
    return given[:: len(given) // count]


def _check_length(input_tokens: int, new_tokens: int, context_length: int) -> None:
    if not input_tokens:
        raise InputError("the prompt is empty")
    if input_tokens + new_tokens > context_length:
        raise InputError(
            f"the prompt ({'over ' * (input_tokens > context_length)}"
            f"{min(input_tokens, context_length)} tokens) and {new_tokens} new tokens "
            f"exceed the context of {context_length}"
        )
