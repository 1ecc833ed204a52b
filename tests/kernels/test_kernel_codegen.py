"""The Triton kernels compile for real GPUs, without one, into wide accesses and no spills."""

import re
import subprocess
from dataclasses import dataclass

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from gradbuf.kernels import accumulate, adamw, decide, norm
from gradbuf.kernels.common import DTYPES

INTEGERS = dict.fromkeys(("rows", "blocks", "stage", "stages", "length"), "i32")
POINTERS = {"table": "*i64", "keys": "*i64", "coefficients": "*fp32", "steps": "*fp32"}


@dataclass(frozen=True)
class Case:
    kernel: triton.JITFunction
    options: dict
    constants: dict
    # The size of an element of each tensor that the kernel can load in bulk, and can store.
    loads: tuple = ()
    stores: tuple = ()

    def compile(self, target):
        """With the hints that a launch would add, which change the use of registers."""
        known = INTEGERS | POINTERS | dict.fromkeys(self.constants, "constexpr")
        signature = {name: known.get(name, "*fp64") for name in self.kernel.arg_names}
        aligned = {
            (param.num,): [["tt.divisibility", 16]]
            for param in self.kernel.params
            if signature[param.name][0] == "*" and not param.do_not_specialize_on_alignment
        }
        source = ASTSource(self.kernel, signature, self.constants, aligned)
        warps = self.options["num_warps"] * 32 // target.warp_size
        return triton.compile(source, target=target, options=self.options | {"num_warps": warps})


# AdamW has a branch for each of the three dtypes.
STATE = (4, 4, 4) + 2 * (4, 4, 4, 2)
NARROW_STATE = (4, 2, 2) + 2 * (4, 2, 2, 2)
WIDE = {"keys": None, "steps": None, "MOMENTS": tl.float32, "BLOCK": adamw.BLOCK}
NARROW = {"MOMENTS": tl.bfloat16, "BLOCK": adamw.BLOCK}
CASES = {
    "norm": Case(norm.norm_kernel, norm.OPTIONS, {"BLOCK": norm.BLOCK}, (4,)),
    "total": Case(norm.total_kernel, norm.OPTIONS, {"BLOCK": norm.TOTAL_BLOCK}),
    "decide": Case(decide.decide_kernel, decide.OPTIONS, {"ADAM": True, "BLOCK": decide.BLOCK}),
    "adamw": Case(adamw.adamw_kernel, adamw.OPTIONS, WIDE, (4, 4, 4, *STATE), STATE),
    "adamw-bf16-moments": Case(
        adamw.adamw_kernel, adamw.OPTIONS, NARROW, (4, 4, 4, *NARROW_STATE), NARROW_STATE
    ),
}
for dtype, name in DTYPES.items():
    constants, all_three = {"SOURCE": name, "BLOCK": accumulate.BLOCK}, (4, *2 * [dtype.itemsize])
    CASES[f"accumulate-{name}"] = Case(
        accumulate.accumulate_kernel, accumulate.OPTIONS, constants, all_three, all_three
    )

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.heavy,
    pytest.mark.parametrize("case", CASES.values(), ids=CASES),
]


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_nvidia(arch, case, tmp_path):
    ptx = case.compile(GPUTarget("cuda", arch, 32)).asm["ptx"]

    def count(pattern):
        return len(re.findall(pattern, ptx))

    fours = case.constants["BLOCK"] // (32 * case.options["num_warps"]) // 4
    # The aligned path moves all its elements four at a time.
    for kind, sizes in (("ld", case.loads), ("st", case.stores)) if case.loads else ():
        assert count(rf"{kind}\.global\.v4\.b32") == fours * sizes.count(4)
        assert count(rf"{kind}\.global\.v2\.b32") == fours * sizes.count(2)
    if case.stores:
        # The other must assume no alignment. It takes a quarter of a block at a time.
        assert count(r"st\.global\.b(16|32)") == fours * len(case.stores)
        assert count(r"div\.rn\.f32") > 0
        assert count(r"div\.(full|approx)|sqrt\.approx|fma\.|\.shared") == 0
    assert count(r"(atom|red)\.global") == 0

    (tmp_path / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [get_ptxas(arch).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    print(f"{registers} registers")
    # With more than 64, fewer than half of a multiprocessor's threads can run.
    assert registers <= 64 or not case.loads


def test_amd(case):
    assembly = case.compile(GPUTarget("hip", "gfx942", 64)).asm["amdgcn"]
    assert not case.loads or re.search(r"(global|buffer)_load_dwordx4", assembly)
    assert not case.stores or re.search(r"(global|buffer)_store_dwordx4", assembly)
    assert re.findall(r"\.[sv]gpr_spill_count:\s+(\d+)", assembly) == ["0", "0"]
