"""The Triton kernel compiles for real GPUs, without one, into wide accesses and no spills."""

import re
import subprocess

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from gradbuf.kernels import accumulate

pytestmark = [
    pytest.mark.host,
    pytest.mark.heavy,
    pytest.mark.parametrize("dtype", accumulate.SOURCES, ids=str),
]


def compile_for(target, dtype):
    source = ASTSource(
        accumulate.accumulate_kernel,
        {"table": "*i64", "rows": "i32", "SOURCE": "constexpr", "BLOCK": "constexpr"},
        {"SOURCE": accumulate.SOURCES[dtype], "BLOCK": accumulate.BLOCK},
    )
    return triton.compile(source, target=target, options=accumulate.OPTIONS)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_nvidia(arch, dtype, tmp_path):
    ptx = compile_for(GPUTarget("cuda", arch, 32), dtype).asm["ptx"]

    def count(pattern):
        return len(re.findall(pattern, ptx))

    per_thread = accumulate.BLOCK // (32 * accumulate.OPTIONS["num_warps"])
    # The aligned path moves all its bytes 16 at a time.
    assert count(r"ld\.global\.v4\.b32") == per_thread * (4 + dtype.itemsize) // 16
    assert count(r"st\.global\.v4\.b32") == per_thread * (4 + dtype.itemsize) // 16
    # The other must assume no alignment.
    assert count(r"st\.global\.b(16|32)") == 2 * per_thread
    assert count(r"div\.rn\.f32") > 0 and count(r"div\.(full|approx)|fma\.") == 0

    (tmp_path / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [get_ptxas(arch).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log


def test_amd(dtype):
    assembly = compile_for(GPUTarget("hip", "gfx942", 64), dtype).asm["amdgcn"]
    assert re.search(r"(global|buffer)_load_dwordx4", assembly)
    assert re.search(r"(global|buffer)_store_dwordx4", assembly)
    assert re.findall(r"\.[sv]gpr_spill_count:\s+(\d+)", assembly) == ["0", "0"]
