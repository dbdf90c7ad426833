"""What a run or a search of real kernels has left out."""

from collections.abc import Iterable

from pdsim.protocols.flashinfer.protocol import FlashInfer
from pdsim.protocols.model import Model

_LIMITS = (
    "Fused norms and quantisation, other architectures' branches and all host code were not run.",
    "A load never sees a store that follows it in the model, so a release that orders only earlier "
    "loads is not put to the test.",
)


def scope_notes(models: Iterable[Model]) -> list[str]:
    """Empty unless the models are of real kernels."""
    protocols = _real(models)
    if not protocols:
        return []
    spans = protocols[0].source.spans(protocols[0].lines()[0])
    compiled = "Only the plain all-reduce was interpreted, compiled for compute capability 9.0"
    return [f"{compiled}. Its instructions come from within {spans}.", *_LIMITS]


def lines_not_run(models: Iterable[Model]) -> list[str]:
    """Of the kernels that the first model launches, the source lines that no model has run."""
    protocols = _real(models)
    if not protocols:
        return []
    missed = protocols[0].lines()[0].difference(*(each.lines()[1] for each in protocols))
    return [f"never ran: {protocols[0].source.quote(line)}" for line in sorted(missed)]


def _real(models: Iterable[Model]) -> list[FlashInfer]:
    return [model.protocol for model in models if isinstance(model.protocol, FlashInfer)]
