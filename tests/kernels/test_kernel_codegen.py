"""The Triton kernels compile for real GPUs, without one, into wide accesses and no spills."""

import re
import subprocess
from dataclasses import dataclass
from types import ModuleType

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from gradbuf.kernels import accumulate, adamw, norm
from gradbuf.kernels.common import DTYPES


@dataclass(frozen=True)
class Case:
    module: ModuleType
    arguments: tuple
    constants: dict
    # The size of an element of each tensor that the kernel can load, and can store.
    loads: tuple
    stores: tuple

    def compile(self, target):
        kernel = getattr(self.module, f"{self.module.__name__.split('.')[-1]}_kernel")
        constants = self.constants | {"BLOCK": self.module.BLOCK}
        signature = {"table": "*i64", "rows": "i32"} | dict.fromkeys(self.arguments, "*fp32")
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        return triton.compile(source, target=target, options=self.module.OPTIONS)


CASES = {"norm": Case(norm, ("factor", "partials"), {}, (4,), ())}
for dtype, name in DTYPES.items():
    both = (4, dtype.itemsize)
    CASES[f"accumulate-{name}"] = Case(accumulate, (), {"SOURCE": name}, both, both)
    state = (4, 4, 4) if dtype == torch.float32 else (4, 4, 4, 2)
    arguments = ("coefficients", "proceed")
    CASES[f"adamw-{name}"] = Case(adamw, arguments, {"DTYPE": name}, (4, *state), state)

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

    per_thread = case.module.BLOCK // (32 * case.module.OPTIONS["num_warps"])
    # The aligned path moves all its bytes 16 at a time.
    assert count(r"ld\.global\.v4\.b32") == per_thread * sum(case.loads) // 16
    assert count(r"st\.global\.v4\.b32") == per_thread * sum(case.stores) // 16
    if case.stores:
        # The other must assume no alignment.
        assert count(r"st\.global\.b(16|32)") == per_thread * len(case.stores)
        assert count(r"div\.rn\.f32") > 0
        assert count(r"div\.(full|approx)|sqrt\.approx|fma\.") == 0
    assert count(r"(atom|red)\.global") == 0

    (tmp_path / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [get_ptxas(arch).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log


def test_amd(case):
    assembly = case.compile(GPUTarget("hip", "gfx942", 64)).asm["amdgcn"]
    assert re.search(r"(global|buffer)_load_dwordx4", assembly)
    assert not case.stores or re.search(r"(global|buffer)_store_dwordx4", assembly)
    assert re.findall(r"\.[sv]gpr_spill_count:\s+(\d+)", assembly) == ["0", "0"]
