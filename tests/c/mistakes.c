/* Makes the mistake that its argument names, on two ranks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { LONG = 4 << 20 };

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
    if (!strncmp(argv[1], "test", 4)) {
        MPI_Request request;
        int is_done = 0;
        MPI_Irecv(&data, 1, MPI_INT, !rank, 7, MPI_COMM_WORLD, &request);
        while (!argv[1][4]) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        for (;;) MPI_Testall(1, &request, &is_done, MPI_STATUSES_IGNORE);
    }
    if (!strcmp(argv[1], "null") && !rank) *(volatile int *)argv[2] = 0;
    if (!strcmp(argv[1], "buffer")) {
        char *buffer = mmap(NULL, LONG, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (rank) MPI_Recv(buffer, LONG, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else if (!mprotect(buffer + LONG / 2, LONG / 2, PROT_NONE)) MPI_Send(buffer, LONG, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    }
    /* No mistake: rank 1 branches on what has arrived in new memory. */
    for (int bytes = 8; !strcmp(argv[1], "long") && bytes <= LONG; bytes *= 2) {
        char *buffer = rank ? malloc(bytes) : calloc(bytes, 1);
        MPI_Request request;
        MPI_Ibcast(buffer, bytes, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (memchr(buffer, 1, bytes)) return 1;
        free(buffer);
    }
    return MPI_Finalize();
}
