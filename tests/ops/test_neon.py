"""The NEON tiles, compiled for aarch64 and run under an emulator."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from samebits.ops.cpu.backend import CpuOps
from samebits.ops.cpu.isa import PATHS
from samebits.ops.cpu.packing import FORMATS
from samebits.ops.cpu.tile import TileArguments, define_tile, tile_shapes
from samebits.tensors import Tensor
from tests import reference_ops as reference
from tests.ops.harness import normal
from tests.support import assert_same_bits

unicorn = pytest.importorskip("unicorn")

CODE, TABLE, X, WEIGHTS, OUT, STACK, END = (0x10000 * place for place in range(1, 8))


def machine_code(weight_format, rows, strips):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = ir.Module()
    define_tile(module, PATHS["neon"], weight_format, rows, strips)
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon", opt=3)
    parsed, passes = (
        llvm.parse_assembly(str(module)),
        llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3)),
    )
    passes.getModulePassManager().run(parsed, passes)
    assert "fmla" in machine.emit_assembly(parsed)
    sections = llvm.ObjectFileRef.from_data(machine.emit_object(parsed)).sections()
    return next(section.data() for section in sections if section.is_text() and section.size())


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize(("rows", "strips"), tile_shapes(PATHS["neon"]))
def test_tile(dtype, rows, strips):
    rng, inputs, arm = np.random.default_rng(rows), 38, unicorn.arm64_const
    x, w = reference.operand(normal(rng, rows, inputs), dtype), normal(rng, 16 * strips, inputs).astype(dtype)
    packed = CpuOps(dtype, 1).matrices([[Tensor.of(w)]]).strips[0]
    emulator = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
    emulator.mem_map(CODE, END)
    emulator.reg_write(arm.UC_ARM64_REG_CPACR_EL1, 3 << 20)  # turns the vector unit on
    contents = machine_code(FORMATS[dtype], rows, strips), X + 4 * inputs * np.arange(rows), x, packed
    for address, data in zip((CODE, TABLE, X, WEIGHTS), contents, strict=True):
        emulator.mem_write(address, bytes(data))

    for start, steps in ((0, 7), (7, packed.shape[1] - 7)):  # the second call resumes the first one's sums
        x_offset, weights = 4 * start * FORMATS[dtype].per_step, WEIGHTS + 64 * start
        arguments = TileArguments(
            TABLE, x_offset, weights, packed.strides[0], steps, OUT, 64 * strips, start, WEIGHTS, 0, 64
        )
        for index, value in enumerate(arguments[:8]):
            emulator.reg_write(getattr(arm, f"UC_ARM64_REG_X{index}"), value)
        emulator.mem_write(STACK, np.array(arguments[8:]).tobytes())
        emulator.reg_write(arm.UC_ARM64_REG_SP, STACK)
        emulator.reg_write(arm.UC_ARM64_REG_LR, END)
        emulator.emu_start(CODE, END)
    result = np.frombuffer(emulator.mem_read(OUT, 64 * strips * rows), np.float32).reshape(rows, -1)
    assert_same_bits(result, reference.linear(x, w))
