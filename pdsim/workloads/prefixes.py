"""Gives prompts their streams, so that equal leading blocks are equal leading tokens."""

from collections.abc import Hashable, Sequence

from pdsim.core.request import Spans

_ROOT = -1


class PrefixIndex:
    """A trie with one stream for each unbranched path, which keeps a prompt's spans few.

    A block is a trace's hash id, or with a size of 1, a token.
    """

    def __init__(self, block_size: int = 1) -> None:
        self._block_size = block_size
        self._streams = 0
        # (stream, depth, next block) -> the stream that leaves there, and its blocks from there on
        self._branches: dict[tuple[int, int, Hashable], tuple[int, list[Hashable]]] = {}

    def fresh_stream(self) -> int:
        self._streams += 1
        return self._streams - 1

    def spans(self, blocks: Sequence[Hashable], tokens: int | None = None) -> Spans:
        """Of a prompt with these blocks. Tokens past the last block are its own."""
        size = self._block_size
        tokens = len(blocks) * size if tokens is None else tokens
        rest = list(blocks[: -(-tokens // size)])
        spans, stream, depth = [], _ROOT, 0
        while rest:
            # A last, partial block stays off the path: the next turn will differ there, and
            # would otherwise branch, adding a span to every turn after it.
            whole = max(1, min(len(rest), tokens // size - depth))
            key = (stream, depth, rest[0])
            if key not in self._branches:
                self._branches[key] = (self.fresh_stream(), rest[:whole])
            stream, path = self._branches[key]
            shared = _common_length(path, rest)
            if (
                shared == len(path) < whole
                and (stream, depth + shared, rest[shared]) not in self._branches
            ):
                path += rest[shared:whole]
                shared = whole
            rest, depth = rest[shared:], depth + shared
            spans.append((stream, min(depth * size, tokens)))
        if depth * size < tokens:
            spans.append((self.fresh_stream(), tokens))
        return tuple(spans)


def _common_length(left: list[Hashable], right: list[Hashable]) -> int:
    length = min(len(left), len(right))
    if left[:length] == right[:length]:
        return length
    return next(index for index in range(length) if left[index] != right[index])


def prefixed(prefix_stream: int, prefix_tokens: int, own_stream: int, tokens: int) -> Spans:
    """A shared opening, then the prompt's own tokens."""
    if not prefix_tokens:
        return ((own_stream, tokens),)
    if prefix_tokens >= tokens:
        return ((prefix_stream, tokens),)
    return ((prefix_stream, prefix_tokens), (own_stream, tokens))
