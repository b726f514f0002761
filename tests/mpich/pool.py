"""A task pool, under `python -m mpi4py.futures` or, with an argument, in a communicator."""

import sys

from mpi4py import MPI
from mpi4py.futures import MPICommExecutor, MPIPoolExecutor

if __name__ == "__main__":
    assert MPI.Get_library_version().startswith("rmpi")
    with MPICommExecutor() if sys.argv[1:] else MPIPoolExecutor() as pool:
        if pool is not None:
            print(sum(pool.map(abs, range(-100, 0))))
