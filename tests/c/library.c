/* A C library for a Rust program, which lends it a communicator. */
#include <mpi.h>

int sum_and_world_size(MPI_Comm comm, int number, int *world_size) {
    int is_initialized;
    MPI_Initialized(&is_initialized);
    MPI_Comm_size(MPI_COMM_WORLD, world_size);
    MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_INT, MPI_SUM, comm);
    return is_initialized ? number : -1;
}
