"""A pytest plug-in that runs the path named in SAMEBITS_ISA on a processor that lacks it.

LLVM splits or joins the path's vectors to fit the real registers, and two fmas stand in for VDPBF16PS. That checks the
path's tiles and memory layouts, though not its instructions.
"""

from collections import defaultdict
from unittest import mock

import llvmlite.binding

with mock.patch.object(llvmlite.binding, "get_host_cpu_features") as features:
    features.return_value.get = defaultdict(lambda: True).__getitem__
    from samebits.ops.cpu import isa  # noqa: F401

from samebits.ops.cpu import tile
from samebits.ops.cpu.vector import HIGH_HALF, Vectors, call


def call_or_emulate(b, name, result, *arguments):
    if "dpbf16ps" not in name:
        return call(b, name, result, *arguments)
    v, total = Vectors(b), arguments[0]
    for half in (lambda words: b.and_(words, v.int(HIGH_HALF)), lambda words: b.shl(words, v.int(16))):
        total = v.fma(*(b.bitcast(half(b.bitcast(pairs, v.ints)), v.floats) for pairs in arguments[1:]), total)
    return total


tile.call = call_or_emulate
