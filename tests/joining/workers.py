"""workers.py LIBRARY METHOD WHEN: a worker of multiprocessing initializes MPI, as it would by importing mpi4py.

The rank does so "before" or "after" that, or "never". Each prints the size of its job.
"""

import ctypes
import multiprocessing
import os
import sys

COMM_WORLD = ctypes.c_void_p(0x101)


def use_mpi(name: str) -> ctypes.CDLL:
    mpi = ctypes.CDLL(sys.argv[1])
    size = ctypes.c_int()
    mpi.MPI_Init(None, None)
    mpi.MPI_Comm_size(COMM_WORLD, ctypes.byref(size))
    os.write(1, f"{name} {size.value}\n".encode())
    return mpi


def work() -> None:
    use_mpi("worker").MPI_Finalize()


def main() -> None:
    method, when = sys.argv[2:]
    mpi = use_mpi("rank") if when == "before" else None
    worker = multiprocessing.get_context(method).Process(target=work)  # type: ignore[attr-defined]
    worker.start()
    worker.join()
    if when == "after":
        mpi = use_mpi("rank")
    if mpi:
        mpi.MPI_Finalize()
    sys.exit(worker.exitcode)


if __name__ == "__main__":
    main()
