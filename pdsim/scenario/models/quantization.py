"""Gives each matrix its precision: the checkpoint's, or the one that the scenario asks for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from pdsim.scenario.models.layers import BF16, FP8, NVFP4, Layer, Matrix, Mlp, Precision
from pdsim.scenario.models.mlp import ROUTER
from pdsim.scenario.models.module_names import ModuleTable
from pdsim.scenario.models.schemes import Scheme

Stack = tuple[Layer, ...]


def as_published(stack: Stack, scheme: Scheme) -> tuple[Stack, Precision, list[str]]:
    """Also the head's precision, and the modules that are named but could not be placed."""
    ignored, targets = ModuleTable(dict.fromkeys(scheme.ignored, BF16)), ModuleTable(scheme.targets)

    def precision(index: int, matrix: Matrix) -> Precision:
        named = ignored.get(matrix.name, index), targets.get(matrix.name, index)
        return named[0] or named[1] or scheme.default

    stack = _with_precisions(stack, precision)
    head = ignored.get("lm_head") or targets.get("lm_head") or BF16
    return stack, head, ignored.unmatched(len(stack)) + targets.unmatched(len(stack))


def as_asked(stack: Stack, quantization: str) -> Stack:
    """`fp4` leaves latent and recurrent mixers as they are, as NVIDIA's FP4 checkpoints do."""

    def precision(index: int, matrix: Matrix) -> Precision:
        layer = stack[index]
        if quantization != "fp4":
            return FP8 if quantization == "fp8" else BF16
        is_delicate = layer.recurrent or any(".kv_" in each.name for each in layer.mixer_matrices)
        return matrix.precision if is_delicate and matrix in layer.mixer_matrices else NVFP4

    return _with_precisions(stack, precision)


def widened(stack: Stack, plain: Precision) -> Stack:
    """With what is not quantised in the scenario's own `dtype`."""
    return _with_precisions(
        stack, lambda _, m: plain if m.precision == BF16 else m.precision, plain
    )


def parameters_by_precision(stack: Iterable[Layer]) -> Counter[Precision]:
    totals: Counter[Precision] = Counter()
    for layer, count in Counter(stack).items():
        for matrix, copies in _matrices(layer):
            totals[matrix.precision] += count * copies * matrix.parameters
    return totals


def _matrices(layer: Layer) -> Iterator[tuple[Matrix, int]]:
    yield from ((matrix, 1) for matrix in layer.mixer_matrices + layer.mlp_matrices)
    if moe := layer.moe:
        yield from ((matrix, moe.routed) for matrix in moe.expert.matrices)


def _with_precisions(
    stack: Stack, choose: Callable[[int, Matrix], Precision], router: Precision = BF16
) -> Stack:
    """Layers that come out alike are one object, which makes them quick to count."""
    alike: dict[Layer, Layer] = {}
    layers = (_layer_with(layer, index, choose, router) for index, layer in enumerate(stack))
    return tuple(alike.setdefault(layer, layer) for layer in layers)


def _layer_with(
    layer: Layer, index: int, choose: Callable[[int, Matrix], Precision], router: Precision
) -> Layer:
    def each(matrices: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        return tuple(
            replace(matrix, precision=router if matrix.name == ROUTER else choose(index, matrix))
            for matrix in matrices
        )

    def mlp(part: Mlp) -> Mlp:
        return replace(part, matrices=each(part.matrices))

    attention, recurrent, moe = layer.attention, layer.recurrent, layer.moe
    if moe:
        shared = moe.shared and mlp(moe.shared)
        moe = replace(moe, expert=mlp(moe.expert), router=each(moe.router), shared=shared)
    return Layer(
        attention=attention and replace(attention, matrices=each(attention.matrices)),
        recurrent=recurrent and replace(recurrent, matrices=each(recurrent.matrices)),
        mlp=layer.mlp and mlp(layer.mlp),
        moe=moe,
    )
