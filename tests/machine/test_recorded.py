"""Trees recorded from Linux 6.1 in a virtual machine.

The process is in outer/inner, limited to 256 MiB. outer is limited to 300 MiB and 1.5 processors, and another child
of it holds 100 MiB in tmpfs. So the looser limit leaves less room.
"""

import json
import sys
from pathlib import Path

import pytest

from colibri_jax.machine.cgroup import cpu_quota
from colibri_jax.machine.memory import available_memory
from colibri_jax.notation.sizes import MIB


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("version", [1, 2])
def test_nested_limits_as_the_kernel_wrote_them(fake_machine, version):
    root = fake_machine(json.loads((Path(__file__).parent / f"recorded/cgroup-v{version}.json").read_bytes()))
    available = available_memory(root)
    assert 199 * MIB < available.nbytes < 200 * MIB
    assert available.origin.startswith(f"cgroup v{version} limit of 300")
    assert cpu_quota(root) == 1.5
