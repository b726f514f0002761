"""Python loads rmpi late, and its mmap module later still. Run as: late_loading.py LIBRARY, on two ranks."""

import contextlib
import ctypes
import importlib
import os
import sys

PAGE = 4096
BYTES = 40 * PAGE
# Enough for both ends to be cached before the last.
USES = 40
GUARD_INSTALL, GUARD_REMOVE = 102, 103
IPC_RMID, SHM_REMAP = 0, 0o40000
# The standard ABI's handles.
WORLD, BYTE = ctypes.c_void_p(0x101), ctypes.c_void_p(0x247)

rank = int(os.environ["RMPI_RANK"])
mpi = ctypes.CDLL(sys.argv[1])
mpi.MPI_Init(None, None)
mmap = importlib.import_module("mmap")
libc = ctypes.CDLL("libc.so.6")

for way in ["guard", "segment"]:
    buffer = mmap.mmap(-1, BYTES, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    for use in range(1, USES + 1):
        if rank and use == USES and way == "guard":
            # Linux before 6.13 has no guard regions.
            with contextlib.suppress(OSError):
                buffer.madvise(GUARD_INSTALL, PAGE, PAGE)
                buffer.madvise(GUARD_REMOVE, PAGE, PAGE)
        if rank and use == USES and way == "segment":
            last_page = ctypes.c_void_p(start + BYTES - PAGE)
            segment = libc.shmget(0, PAGE, 0o600)
            libc.shmat(segment, last_page, SHM_REMAP)
            libc.shmctl(segment, IPC_RMID, None)
            assert libc.shmdt(last_page) == 0
            assert libc.mremap(ctypes.c_void_p(start), BYTES - PAGE, BYTES, 0) != -1
        buffer[:] = bytes([0 if rank else use]) * BYTES
        mpi.MPI_Bcast(ctypes.c_void_p(start), BYTES, BYTE, 0, WORLD)
        assert buffer[:] == bytes([use]) * BYTES, f"stale after the {way}"
mpi.MPI_Finalize()
print("ok")
