"""Times a few calls through mpi4py, as rmpi-bench does through Rust: rmpirun -n 2 python calls.py 24 100000"""

import statistics
import sys
from collections.abc import Callable

import numpy
from mpi4py import MPI

SAMPLES: int = 200
CALLS: int = 20
world = MPI.COMM_WORLD


def microseconds(call: Callable[[], object]) -> float:
    """The median time of a call."""
    times = []
    for _ in range(SAMPLES):
        start = MPI.Wtime()
        for _ in range(CALLS):
            call()
        times.append(MPI.Wtime() - start)
    return float(statistics.median(times)) / CALLS * 1e6


def measure(size: int) -> None:
    source, target = numpy.ones(size // 8), numpy.zeros(size // 8)
    window = MPI.Win.Allocate(size, comm=world)

    def round_trip() -> None:
        if world.rank == 0:
            world.Send(source, 1)
        world.Recv(target, 1 - world.rank)
        if world.rank == 1:
            world.Send(source, 0)

    def put() -> None:
        if world.rank == 0:
            window.Put(source, 1)
            window.Flush(1)

    window.Lock_all()
    times = {
        "pingpong": microseconds(round_trip) / 2,
        "allreduce": microseconds(lambda: world.Allreduce(source, target)),
        "put": microseconds(put),
    }
    window.Unlock_all()
    window.Free()
    if world.rank == 0:
        print(size, *(f"{name} {time:.3g}" for name, time in times.items()))


for argument in sys.argv[1:]:
    measure(int(argument))
