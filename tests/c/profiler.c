/* A profiler, which counts sends and is linked into a program or preloaded. */
#include <mpi.h>
#include <stdio.h>

static int sends;

int MPI_Send(const void *buffer, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm) {
    sends++;
    return PMPI_Send(buffer, count, type, to, tag, comm);
}

int MPI_Finalize(void) {
    fprintf(stderr, "sends: %d\n", sends);
    return PMPI_Finalize();
}
