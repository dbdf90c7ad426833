"""Real patches can stay within what the manual lists."""

import ast
import inspect
import sys
from pathlib import Path

import pytest

from pdsim import patches
from pdsim.engine.parts import Part
from pdsim.patches.bytecode import attributes_set, methods_of
from tests.patches.surface import NAMES, PIECES, SIGNATURES

BUNDLED = sorted(Path(patches.__file__).parent.glob("bundled/*.py"))
OF_CONTAINERS = {*dir(dict), *dir(list), *dir(set)}


def undocumented(source, others=()):
    """What it imports, replaces or touches that neither the manual nor the patches define."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imports |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    foreign = {
        module
        for module in imports
        if module not in sys.stdlib_module_names
        and module != "pdsim.patches"
        and not module.startswith("pdsim.patches.bundled.")
    }
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= defined_in(source)
    own = {name for text in (source, *others) for name in defined_in(text)} - engine_names()
    return foreign | (used - NAMES - own - OF_CONTAINERS)


def defined_in(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
    return names


def engine_names():
    classes = [each for each in vars(patches).values() if isinstance(each, type)]
    return {name for each in classes for name in names_of(each)}


def names_of(owner):
    return {*vars(owner)}.union(*map(attributes_set, methods_of(owner).values()))


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: path.stem)
def test_a_bundled_patch_uses_only_what_is_documented(path):
    imported = [each.read_text() for each in BUNDLED if each.stem in path.read_text()]
    assert undocumented(path.read_text(), imported) == set()


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from pdsim.engine.radix import Node", "pdsim.engine.radix"),
        ("def discard_ended(self): pass", "discard_ended"),
        ("self.last_batch_size = 0", "last_batch_size"),
        ("req.next_input", "next_input"),
    ],
)
def test_an_undocumented_name_is_noticed(source, name):
    assert undocumented(source) == {name}


def test_what_is_documented_can_be_imported_and_the_reverse():
    assert len(PIECES) > 100
    assert [each for each in PIECES if not hasattr(getattr(patches, each[0]), each[1])] == []
    queues = {name for name in patches.__all__ if name.startswith(("PREFILL_", "DECODE_"))}
    assert set(patches.__all__) - queues - NAMES == {"Patch"} - NAMES


def test_the_engine_leaves_private_names_to_patches():
    def ours(part):
        for child in part.__subclasses__():
            if child.__module__.startswith(("pdsim.engine.", "pdsim.shortcuts.")):
                yield child
                yield from ours(child)

    private = [
        (part.__name__, name)
        for part in ours(Part)
        for name in names_of(part)
        if name.startswith("_") and "__" not in name
    ]
    assert private == []


def test_each_piece_has_the_signature_that_the_manual_gives():
    assert len(SIGNATURES) > 150
    for (part, name), documented in SIGNATURES.items():
        piece = getattr(getattr(patches, part), name)
        arguments = ", ".join(list(inspect.signature(piece).parameters)[1:])
        assert documented == f"{'async ' * inspect.iscoroutinefunction(piece)}{name}({arguments})"
