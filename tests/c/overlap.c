/* A long MPI_Iallreduce beside a program that computes: `overlap tests` and `overlap thread`. */
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { COUNT = 6 << 20 };

static int rank, size;

/* The ranks take turns to test, so that the count does not depend on the machine's speed. */
static int count_tests(MPI_Request *request) {
    int file = open("turns", O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, 4096)) abort();
    atomic_int *turn = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), *finished = turn + 1;
    int tests = 0, is_done = 0;
    for (int mine = rank; *finished < size; mine += size) {
        while (*turn != mine && *finished < size) sched_yield();
        if (!is_done) {
            MPI_Test(request, &is_done, MPI_STATUS_IGNORE);
            tests++;
            *finished += is_done;
        }
        ++*turn;
    }
    return tests;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    volatile float *sums = malloc(COUNT * sizeof(float));
    for (int i = 0; i < COUNT; i++) sums[i] = 1;
    MPI_Request request;
    int tests = 0;
    MPI_Iallreduce(MPI_IN_PLACE, (void *)sums, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
    if (!strcmp(argv[1], "tests")) tests = count_tests(&request);
    /* Unless the tests have ended it, only the thread can. */
    for (int i = 0; i < COUNT; i++)
        while (sums[i] != size) usleep(1000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, &tests, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) printf("%d\n", tests);
    return MPI_Finalize();
}
