"""Lays a user's patches over a scheduler's, over the features, over the shortcuts that hold."""

from collections.abc import Collection, Mapping, Sequence

from pdsim.core.aliases import PIECES
from pdsim.core.errors import InputError
from pdsim.core.life_cycle import LifeCycleChanges
from pdsim.core.queues import PUSH
from pdsim.engine.parts import Part, Parts, TransferPair, engine_base
from pdsim.features.choice import mixins_for
from pdsim.patches import checks, watch
from pdsim.patches.bytecode import methods_of, names_used
from pdsim.patches.checks import Mixin
from pdsim.patches.patch import Patch, mixins_of
from pdsim.scenario.features import Feature
from pdsim.shortcuts import choice, roomy_pools, selective_polls


class PatchedParts(Parts):
    # What the user's patches replace: by label, each piece's class and name.
    own_pieces: Mapping[str, tuple[type[Part], str]] = {}
    notes: tuple[str, ...] = ()
    treats_ranks_alike = True


def combine(
    patches: Sequence[type[Patch]],
    scheduler: type[Patch] | None = None,
    skips_iterations: bool = True,
    looks_ahead: bool = True,
    features: Collection[Feature] = (),
    overdraws: bool = False,
    polls_news: bool = False,
) -> PatchedParts:
    """Refuses two of `patches` that replace the same piece, unless one extends the other."""
    base_patches = _included([scheduler] if scheduler else [])
    own_patches = [patch for patch in _included(patches) if patch not in base_patches]
    own, base = _mixins(own_patches), _mixins(base_patches)
    checks.check(own, base)
    own_parts, all_parts = [each.part for each in own], [each.part for each in (*own, *base)]
    for part in own_parts:
        watch.watch(part)
    transfer = _transfer([*own_patches, *base_patches])
    replaced = [
        (engine_base(each.part), name) for each in (*own, *base) for name in vars(each.part)
    ]
    shortcuts = mixins_for(features)
    if overdraws:
        shortcuts = roomy_pools.overdrawing(shortcuts)
    # A pool's own count of free pages leaves out those that were taken ahead of need.
    elif looks_ahead and "free" not in names_used(own_parts):
        shortcuts += choice.keeping_pages(replaced)
    if polls_news:
        shortcuts += selective_polls.PARTS
    if skips_iterations:
        acts_unseen = bool(base or transfer) or watch.acts_unseen(own_parts)
        shortcuts += choice.skipping_iterations(replaced, acts_unseen)
    listed = [*patches, *([scheduler] if scheduler else [])]
    changes = _changes([*base_patches, *reversed(own_patches)], listed) if listed else None
    parts = PatchedParts(all_parts, shortcuts, transfer, changes)
    parts.own_pieces, parts.notes = _own_pieces(own, base), tuple(checks.overwritten(own, base))
    # Each must say so itself: a promise about a patch is none about what extends it.
    parts.treats_ranks_alike = all(vars(each).get("treats_ranks_alike") for each in listed)
    return parts


def _included(patches: Sequence[type[Patch]]) -> list[type[Patch]]:
    """An extension must come before what it extends in the method resolution order."""
    included = dict.fromkeys(
        base for patch in patches for base in patch.__mro__ if issubclass(base, Patch)
    )
    return sorted(included, key=lambda patch: -len(patch.__mro__))


def _mixins(patches: Sequence[type[Patch]]) -> list[Mixin]:
    mixins = [Mixin(patch, part) for patch in patches for part in mixins_of(patch)]
    for _, part in mixins:
        for old, new in PIECES.get(
            f"{engine_base(part).__module__}:{engine_base(part).__name__}", {}
        ).items():
            if old in vars(part) and new not in vars(part):
                setattr(part, new, vars(part)[old])
                delattr(part, old)
    return mixins


def _own_pieces(own: list[Mixin], base: list[Mixin]) -> dict[str, tuple[type[Part], str]]:
    """Without helpers, or what a later patch replaces again and so may keep from running."""
    pieces = {}
    for index, mixin in enumerate(own):
        beneath = checks.attributes_of(mixin.part).union(
            *(b.pieces for b in base if mixin.meets(b))
        )
        above = {name for each in own[:index] if each.meets(mixin) for name in each.pieces}
        for name in methods_of(mixin.part):
            if name in beneath and name not in above and name != "setup" and name[0] != "_":
                pieces[watch.label_of(mixin.part, name)] = mixin.part, name
    return pieces


def _transfer(patches: Sequence[type[Patch]]) -> TransferPair | None:
    declaring = [patch for patch in patches if vars(patch).get("transfer")]
    for other in declaring[1:]:
        if not issubclass(declaring[0], other):
            names = f"{declaring[0].__name__} and {other.__name__}"
            raise InputError(f"patches {names} both replace the transfer; drop one")
    return declaring[0].transfer if declaring else None


def _changes(patches: Sequence[type[Patch]], listed: Sequence[type[Patch]]) -> LifeCycleChanges:
    changes = LifeCycleChanges(
        queues=tuple(queue for patch in patches for queue in vars(patch).get("queues", ())),
        moves=tuple(move for patch in patches for move in vars(patch).get("moves") or ()),
        rare_points=tuple(name for patch in patches for name in vars(patch).get("rare_states", ())),
        lists_every_move=all(vars(patch).get("moves") is not None for patch in listed),
    )
    try:
        changes.applied_to(PUSH)
    except ValueError as error:
        raise InputError(f"patches: {error}") from None
    return changes
