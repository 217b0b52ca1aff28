import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mtdist._numeric import jit

KERNEL = """
from mtdist._numeric.jit import jit
from mtdist.constants import FACTOR

@jit
def scale(value):
    return FACTOR * value
"""
PROGRAM = """
import numba
from mtdist.kernel import scale
print(scale(10), len(scale.stats.cache_hits), repr(numba.config.CACHE_DIR))
"""


@pytest.fixture
def package(tmp_path):
    """An installation of `jit`, a compiled function, and a constant in another module."""
    package = tmp_path / "mtdist"
    (package / "_numeric").mkdir(parents=True)
    (tmp_path / "temp").mkdir()
    shutil.copy(jit.__file__, package / "_numeric")
    (package / "__init__.py").touch()
    (package / "kernel.py").write_text(KERNEL)
    (package / "constants.py").write_text("FACTOR = 2\n")
    return package


def run_kernel(package):
    """Return the kernel's result in a new process, and whether its code came from the cache."""
    root = package.parent
    environment = os.environ | {"PYTHONPATH": str(root), "TMPDIR": str(root / "temp")}
    environment |= {"HOME": str(root / "home"), "XDG_CACHE_HOME": str(root / "home")}
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-B", "-c", PROGRAM]
    output = subprocess.check_output(command, cwd=root, env=environment, text=True)
    result, hit_count, configured_directory = output.split()
    assert configured_directory == "''"
    return int(result), hit_count == "1"


def block_cache_directories(package):
    # Unlike permissions, a file with the directory's name also stops root.
    (package / "__pycache__").touch()
    (package.parent / "home").touch()


def test_jit_recompiles_after_upgrade_changes_constant(package):
    assert run_kernel(package) == (20, False)
    assert run_kernel(package) == (20, True)
    (package / "constants.py").write_text("FACTOR = 3\n")
    assert run_kernel(package) == (30, False)


def test_jit_deletes_least_recently_used_versions(package):
    parent = package / "__pycache__"
    names = ["mtdist-notes", *(f"mtdist-{index:016x}" for index in range(9))]
    for index, name in enumerate(names):
        (parent / name).mkdir(parents=True)
        os.utime(parent / name, (index, index))
    run_kernel(package)
    retained = {path.name for path in parent.iterdir()}
    assert retained & set(names) == {"mtdist-notes", *names[1 - jit.MAX_CACHED_VERSIONS :]}
    assert len(retained - set(names)) == 1


def test_jit_uses_temporary_directory_if_no_other_is_writable(package):
    block_cache_directories(package)
    assert run_kernel(package) == (20, False)
    assert run_kernel(package) == (20, True)
    assert list((package.parent / "temp").rglob("*.nbc"))


def test_jit_ignores_temporary_directory_that_others_can_write(package):
    block_cache_directories(package)
    directory = Path(package.parent, "temp", f"mtdist-numba-{os.getuid()}")
    directory.mkdir()
    directory.chmod(0o777)
    assert run_kernel(package) == (20, False)
    assert not list(directory.iterdir())
