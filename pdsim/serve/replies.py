"""Answers in SGLang's and OpenAI's formats, whole or chunk by chunk."""

from time import monotonic, time
from typing import Any

from pdsim.serve.bodies import Body, ChatBody, GenerateBody, OpenAIBody
from pdsim.serve.prompts import text_of
from pdsim.serve.tickets import Stream

Json = dict[str, Any]


def error_json(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def reply_for(
    body: Body, streams: list[Stream], model: str, is_incremental: bool = False
) -> "Reply":
    if isinstance(body, GenerateBody):
        return GenerateReply(streams, body.is_batch, is_incremental)
    assert isinstance(body, OpenAIBody)
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    return (ChatReply if isinstance(body, ChatBody) else CompletionReply)(
        streams, model, wants_usage
    )


class Reply:
    def __init__(self, streams: list[Stream]) -> None:
        self.streams = streams

    def whole(self) -> object:
        raise NotImplementedError

    def chunk(self, index: int, sent: int) -> Json:
        """What is new in one stream, of which `sent` tokens have gone out."""
        raise NotImplementedError

    def closing_chunks(self) -> list[Json]:
        return []


class GenerateReply(Reply):
    """A chunk has all the text and `output_ids` so far, unless it is incremental."""

    def __init__(self, streams: list[Stream], is_batch: bool, is_incremental: bool) -> None:
        super().__init__(streams)
        self._is_batch, self._is_incremental = is_batch, is_incremental
        self._texts = [""] * len(streams)
        self._started_s = monotonic()

    def whole(self) -> object:
        answers = [self.chunk(index, 0) for index in range(len(self.streams))]
        return answers if self._is_batch else answers[0]

    def chunk(self, index: int, sent: int) -> Json:
        stream = self.streams[index]
        fresh = stream.tokens[sent:]
        self._texts[index] += text_of(fresh)
        meta_info: Json = {
            "id": stream.ticket.ask.name,
            "finish_reason": None,
            "prompt_tokens": len(stream.ticket.ask.token_ids),
            "completion_tokens": len(stream.tokens),
            "cached_tokens": stream.cached_tokens,
        }
        if reason := _finish_reason(stream):
            detail: dict[str, Json] = {
                "length": {"length": len(stream.tokens)},
                "stop": {"matched": None},
                "abort": {"message": stream.reason},
            }
            meta_info["finish_reason"] = {"type": reason, **detail[reason]}
            meta_info["e2e_latency"] = monotonic() - self._started_s
        answer = {"text": self._texts[index], "output_ids": stream.tokens, "meta_info": meta_info}
        if self._is_incremental:
            answer |= {"text": text_of(fresh), "output_ids": fresh}
        return answer | {"index": index} if self._is_batch else answer


class CompletionReply(Reply):
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, streams: list[Stream], model: str, wants_usage: bool) -> None:
        super().__init__(streams)
        self._head = {"id": streams[0].ticket.ask.name, "created": int(time()), "model": model}
        self._wants_usage = wants_usage

    def whole(self) -> object:
        choices = [self._choice(index, None) for index in range(len(self.streams))]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, sent: int) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [self._choice(index, sent)]}

    def closing_chunks(self) -> list[Json]:
        usage = {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}
        return [usage] if self._wants_usage else []

    def content(self, text: str, sent: int | None) -> Json:
        """`sent` is None for a whole answer."""
        return {"text": text}

    def _choice(self, index: int, sent: int | None) -> Json:
        stream = self.streams[index]
        content = self.content(text_of(stream.tokens[sent:]), sent)
        reason = _finish_reason(stream)
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> Json:
        tickets = dict.fromkeys(stream.ticket for stream in self.streams)
        prompt = sum(len(ticket.ask.token_ids) for ticket in tickets)
        cached = sum(ticket.streams[0].cached_tokens for ticket in tickets)
        completion = sum(len(stream.tokens) for stream in self.streams)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatReply(CompletionReply):
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def content(self, text: str, sent: int | None) -> Json:
        message = {"content": text} if sent else {"role": "assistant", "content": text}
        return {"message" if sent is None else "delta": message}


def _finish_reason(stream: Stream) -> str | None:
    if stream.outcome != "completed":
        return stream.outcome and "abort"
    request = stream.ticket.request
    return "stop" if request and len(stream.tokens) >= request.output_tokens else "length"
