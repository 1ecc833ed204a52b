"""What the adapters share: they import no host unasked, and refuse one that does not fit."""

import re
import subprocess
import sys
from unittest import mock

import pytest
from support.scripts import ROOT

from gradbuf.integrations import _frameworks

pytestmark = pytest.mark.cpu_only

HOSTS = {"megatron", "lightning", "accelerate", "transformers", "peft", "sentence_transformers"}


def test_no_host_is_imported_until_its_adapter_is_used():
    script = f"""
import sys, types
import gradbuf, gradbuf.integrations
from gradbuf.integrations import megatron
assert megatron.LocalDDP and not {HOSTS} & set(sys.modules)

core = types.SimpleNamespace(__version__="0.15.3")
for parent, child in ((None, None), (types.SimpleNamespace(core=core), core)):
    sys.modules.update({{"megatron": parent, "megatron.core": child}})
    try:
        megatron.DistributedDataParallel
    except ImportError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    missing, old = done.stdout.splitlines()
    assert "needs megatron-core, which gradbuf's 'megatron' extra installs" in missing
    assert "megatron-core 0.15.3 is not supported" in old


@pytest.mark.parametrize("found", ["2.5.9", "3.0.0rc1", "10.0"])
def test_another_version_is_refused_by_name(found):
    with mock.patch("importlib.metadata.version", return_value=found):
        with pytest.raises(ImportError, match=re.escape(f"host {found} is not supported")):
            _frameworks.require("host", (2, 6), (3,), "extra")
        _frameworks.require("host", (2, 5), (11,), "extra")


def test_a_missing_host_names_its_extra():
    with pytest.raises(ImportError, match="needs no-such-host, which gradbuf's 'its' extra"):
        _frameworks.require("no-such-host", (1,), (2,), "its")
