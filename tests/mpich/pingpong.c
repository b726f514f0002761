/* A message of 8 bytes to this rank itself and back, so that no wait blurs the count of instructions. */
#include <mpi.h>

void pingpong(int rounds) {
    double word = 0;
    MPI_Status status;
    for (int round = 0; round < rounds; round++) {
        MPI_Send(&word, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
        MPI_Recv(&word, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, &status);
    }
}

int main(void) {
    MPI_Init(0, 0);
    pingpong(10000);
    return MPI_Finalize();
}
