"""Whether the client got the right tokens.

A wrong read is noted when it happens and becomes a finding when its token reaches the client: a
step whose result is thrown away may read anything.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from pdsim.core.batch import details_of
from pdsim.core.events import FirstToken
from pdsim.core.findings import Finding
from pdsim.core.request import Request, rid_label, sample_of
from pdsim.core.result import RequestRecord
from pdsim.judge.history import History
from pdsim.scenario.deployment import Deployment
from pdsim.scenario.model import Model

_PRIME = 2**31 - 1

if TYPE_CHECKING:
    from pdsim.scenario.toy import Oracle


class Writer(NamedTuple):
    how: str  # forward pass, transfer, copy or restore
    rid: int
    node: int
    at_ns: int


class Misread(NamedTuple):
    rid: int
    token_index: int  # of the first output token that it spoils
    node: int
    position: int
    page: int
    found: str
    writer: Writer | None
    source_writer: Writer | None = None  # of the memory that `writer` copied


def placeholder_token(request: Request, rid: int) -> int:
    """The first token where none is computed. Like a real one, it follows from the prompt."""
    return (request.spans[-1][0] * 1_000_003 + request.input_tokens * 131 + sample_of(rid)) % _PRIME


@lru_cache(maxsize=16)
def _oracle(model: Model) -> "Oracle":
    from pdsim.scenario.toy import Oracle  # late, since numpy is slow to import

    return Oracle(model)


class Tokens:
    def __init__(
        self,
        deployment: Deployment,
        has_tokens: bool,
        history: History,
        report: Callable[[Finding], None],
    ) -> None:
        self.spoiled: dict[int, Finding] = {}
        self._spoiled_from: dict[int, int] = {}
        self._deployment = deployment
        self._has_tokens = has_tokens
        self._history = history
        self._report = report
        self._has_oracle = has_tokens and deployment.model.is_toy

    def on_misread(self, misread: Misread, at_ns: int) -> None:
        if misread.rid in self.spoiled:
            return
        name, writer, source = self._deployment.name, misread.writer, misread.source_writer
        role = self._deployment.place(misread.node).role
        details = [f"the read was at {at_ns / 1e6:.3f} ms and spoils token {misread.token_index}"]
        requests, mechanism = [misread.rid], f"{role} reads {misread.found}"
        if writer:
            details.append(f"it was put there by {self._tell(writer)}")
            is_foreign = writer.rid not in (misread.rid, -1)
            mechanism += f", from {'another request' if is_foreign else 'its own'} {writer.how}"
            requests += [writer.rid] * is_foreign
        if source and source.rid not in (*requests, -1):
            details.append(f"that copied what had been written by {self._tell(source)}")
            requests.append(source.rid)
        if owners := self._history.owners(misread.node, misread.page):
            details.append(f"page {misread.page} was held by {'; then by '.join(owners)}")
        self._spoiled_from[misread.rid] = misread.token_index
        self.spoiled[misread.rid] = Finding(
            verdict="corruption",
            summary=f"{rid_label(misread.rid)} read {misread.found} on {name(misread.node)}, "
            f"at position {misread.position} in page {misread.page}",
            mechanism=mechanism.replace("another request ", "another request's "),
            requests=requests,
            details=details,
        )

    def _tell(self, writer: Writer) -> str:
        whose = f" for {rid_label(writer.rid)}" if writer.rid >= 0 else ""
        when = f", at {writer.at_ns / 1e6:.3f} ms" if writer.how != "forward pass" else ""
        return f"a {writer.how}{whose} on {self._deployment.name(writer.node)}{when}"

    def check_spoiled(self, records: dict[int, RequestRecord]) -> None:
        for rid, index in self._spoiled_from.items():
            if records[rid].output_tokens > index:
                self._report(self.spoiled[rid])

    def check_first(self, event: FirstToken, request: Request | None) -> None:
        if (
            not self._has_tokens
            and request
            and event.token != placeholder_token(request, event.rid)
        ):
            self._wrong(event.rid, "a first token that is not its own", "first token")
        elif self._has_oracle and event.details and event.details != details_of(event.token):
            self._wrong(event.rid, "metadata that does not fit its first token", "metadata")

    def check_values(self, rid: int, request: Request, tokens: list[int]) -> None:
        if self._has_oracle and tokens:
            expected = _oracle(self._deployment.model).tokens(request, rid, len(tokens))
            for index, (token, right) in enumerate(zip(tokens, expected, strict=True)):
                if token != right:
                    what = f"{token} as token {index}, where the plain computation gives {right}"
                    self._wrong(rid, what, "token")
                    return

    def wrong_length(self, rid: int, count: int, expected: int) -> None:
        self._wrong(rid, f"{count} tokens in place of {expected}", "number of tokens")

    def _wrong(self, rid: int, what: str, kind: str) -> None:
        self._report(
            Finding(
                verdict="corruption",
                summary=f"{rid_label(rid)} got {what}",
                mechanism=f"wrong {kind}",
                requests=[rid],
            )
        )
