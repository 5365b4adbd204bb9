"""Makes files' modes count, also for root."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

DAC_OVERRIDE, DAC_READ_SEARCH = 1, 2
CAPABILITY_VERSION_3 = 0x20080522
PR_CAPBSET_DROP = 24


def give_up_overrides():
    """Capabilities belong to a thread, and the programs that it starts inherit its bounding set."""
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, in two halves
    libc.capget(header, sets)
    for capability in (DAC_OVERRIDE, DAC_READ_SEARCH):
        refused = libc.prctl(PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0) != 0
        if refused and os.geteuid() == 0:
            return
        for index in range(3):
            sets[index] &= ~(1 << capability)
    libc.capset(header, sets)


@contextmanager
def read_only(folder):
    """Gives a function that calls another as a user who cannot write there."""
    modes = {path: path.stat().st_mode for path in [folder, *folder.rglob("*")]}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        with ThreadPoolExecutor(1, initializer=give_up_overrides) as user:
            if not isinstance(user.submit((folder / "probe").touch).exception(), PermissionError):
                pytest.skip("this user can write to a read-only folder")
            yield lambda *call, **options: user.submit(*call, **options).result()
    finally:
        for path, mode in modes.items():
            path.chmod(mode)
