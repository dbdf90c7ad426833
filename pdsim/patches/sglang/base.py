"""The `sglang-base` scheduler: SGLang's mechanics, with the reference engine's repairs.

A hazard's patch on top of it gives counterexamples that carry over to SGLang itself, since those
depend on which pages are reused and on the order of writes.
"""

from typing import ClassVar

from pdsim.patches.sglang.decode import DecodeLoop
from pdsim.patches.sglang.intake import Intake
from pdsim.patches.sglang.prefill import PrefillLoop
from pdsim.patches.sglang.transfer import SerialTransfers


class SGLangBase(Intake, PrefillLoop, DecodeLoop, SerialTransfers):
    moves: ClassVar[tuple[tuple[str, str], ...]] = ()
    treats_ranks_alike = True


PATCH = SGLangBase
