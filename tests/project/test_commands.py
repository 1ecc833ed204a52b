"""The command line and the demo."""

import re
import subprocess
import sys
from unittest import mock

import pytest
from support.scripts import ROOT, environment

from gradbuf import __main__ as command_line
from gradbuf.kernels import grad_kernel

pytestmark = [pytest.mark.cpu_only, pytest.mark.heavy]


def python(*arguments):
    env = environment(PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="")
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True
    )


def test_check_fails_on_a_wrong_kernel(capsys):
    assert command_line.check()
    assert re.search(r"torch +\d.*cpu +ok: c\+\+", capsys.readouterr().out, re.DOTALL)
    idle = grad_kernel.GradKernel("idle", grad_kernel._C.reference_kernel(lambda *row: None))
    with mock.patch.object(grad_kernel, "native", lambda device: idle):
        assert not command_line.check()
    assert "FAILED: the idle kernel is wrong on cpu" in capsys.readouterr().out


def test_the_demo_learns_a_users_text_with_overlap():
    done = python("examples/two_decoders.py", "--text", "LICENSE", "--steps", "20")
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < first - 1.5
    assert re.search(r"(\d+)/\1 buckets left before backward ended", done.stdout)
    assert "kernel back end: c++" in done.stdout and "identical weights" in done.stdout


def test_the_demo_names_a_file_that_it_cannot_use():
    done = python("examples/two_decoders.py", "--text", "missing.txt")
    assert (done.returncode, done.stderr) == (
        1,
        "Cannot read missing.txt: No such file or directory.\n",
    )
