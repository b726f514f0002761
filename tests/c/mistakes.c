/* Makes the mistake that its argument names, on two ranks. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, data = 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    printf("this must not be lost");
    if (!strcmp(argv[1], "deadlock")) MPI_Recv(&data, 1, MPI_INT, !rank, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (!strcmp(argv[1], "operation")) MPI_Allreduce(MPI_IN_PLACE, &data, 1, MPI_INT, rank ? MPI_MAX : MPI_SUM, MPI_COMM_WORLD);
    if (!strcmp(argv[1], "type")) MPI_Bcast(&data, 1, rank ? MPI_FLOAT : MPI_INT, 0, MPI_COMM_WORLD);
    if (!strcmp(argv[1], "varying")) {
        int out[2], counts[2] = {1, 1}, offsets[2] = {0, 1};
        MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, MPI_INT, out, counts, offsets, rank ? MPI_FLOAT : MPI_INT, MPI_COMM_WORLD);
    }
    if (!strcmp(argv[1], "rank") && rank) MPI_Send(&data, 1, MPI_INT, 2, 0, MPI_COMM_WORLD);
    if (!strcmp(argv[1], "abort") && rank) MPI_Abort(MPI_COMM_WORLD, 42);
    return MPI_Finalize();
}
