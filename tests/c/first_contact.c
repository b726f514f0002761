/* Rank 0's first send returns before rank 1 makes a call, and arrives before rank 0 makes another. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void announce(const char *file) { close(creat(file, 0600)); }

static void await(const char *file) {
    while (access(file, F_OK) != 0) usleep(1000);
}

int main(void) {
    static char data[128 << 10];
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) {
        memset(data, 42, sizeof data);
        MPI_Send(data, sizeof data, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
        announce("sent");
        await("received");
    } else {
        await("sent");
        MPI_Recv(data, sizeof data, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        printf("%d %d\n", data[0], data[sizeof data - 1]);
        announce("received");
    }
    return MPI_Finalize();
}
