/* The process is the program's: rmpi raises no floating-point flag, and takes no signal. It needs two ranks. */
#define _GNU_SOURCE
#include <fenv.h>
#include <signal.h>
#include <unistd.h>

#include "require.h"

/* Enough for rmpi to tune itself. A second argument lowers it, for a slow fabric. */
static int usual_rounds = 50;

/* Messages of every protocol, and a collective. */
static void communicate(int rounds) {
    static char data[4 << 20];
    int rank = world_rank();
    int sum;
    for (int bytes = 1; bytes <= LENGTH(data); bytes *= 4) {
        for (int i = 0; i < rounds; i++) {
            if (rank == i % 2) {
                MPI_Send(data, bytes, MPI_BYTE, 1 - rank, 0, WORLD);
            } else {
                MPI_Recv(data, bytes, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
            }
        }
    }
    /* Rank 0 waits for long enough to go to sleep. */
    if (rank == 1) usleep(50000);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(sum == 1);
}

/* Everything from MPI_Init to MPI_Finalize. The program itself only compares numbers, which raises no flag. */
static void use_mpi(void) {
    MPI_Init(NULL, NULL);
    double start = MPI_Wtime();
    communicate(usual_rounds);
    REQUIRE(MPI_Wtime() > start && MPI_Wtick() > 0);
    MPI_Finalize();
}

static void flags(void) {
    feclearexcept(FE_ALL_EXCEPT);
    use_mpi();
    REQUIRE(fetestexcept(FE_ALL_EXCEPT) == 0);
}

/* A thread inherits the traps of the one that starts it, so this covers rmpi's threads too. */
static void traps(void) {
    feenableexcept(FE_ALL_EXCEPT);
    use_mpi();
}

/* The signal is blocked only after MPI_Init, so a thread that rmpi started there has not inherited the mask. */
static void signals(void) {
    sigset_t wanted;
    int received;
    MPI_Init(NULL, NULL);
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    communicate(2);
    kill(getpid(), SIGUSR1);
    /* Any thread that does not block the signal takes it now, and the process dies. */
    usleep(100000);
    REQUIRE(sigwait(&wanted, &received) == 0 && received == SIGUSR1);
    MPI_Finalize();
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 2);
    if (argc > 2) usual_rounds = atoi(argv[2]);
    if (strcmp(argv[1], "flags") == 0) {
        flags();
    } else if (strcmp(argv[1], "traps") == 0) {
        traps();
    } else {
        REQUIRE(strcmp(argv[1], "signals") == 0);
        signals();
    }
    puts("ok");
    return 0;
}
