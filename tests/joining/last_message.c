/* Each rank sends rank 0 a result, so that first contact falls next to MPI_Finalize. With an argument, rank 0 does not
 * receive them, and is in MPI_Finalize as they come. */
#include <mpi.h>

int main(int argc, char **argv) {
    int rank, size, result = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank > 0) MPI_Send(&result, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    for (int sender = 1; rank == 0 && argc == 1 && sender < size; sender++)
        MPI_Recv(&result, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Finalize();
}
