/* Lets the jobs of `compare` take turns on the same cores. A rank sleeps until the same rank of the previous job wakes
 * it, so every job must place its ranks on the same hosts. */
#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { PATIENCE_SECONDS = 300 };

static sem_t *own_turn, *next_turn;

static void fail(const char *words) {
    fprintf(stderr, "compare: %s\n", words);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void await_turn(void) {
    struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_SECONDS};
    while (sem_timedwait(own_turn, &deadline))
        if (errno != EINTR) fail("a rank's turn did not come; give every runtime the same hosts, in the same order");
}

/* Gives the next job its turn, and returns when this one has the cores again. */
static void take_next_turn(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    sem_post(next_turn);
    await_turn();
}

/* Returns in this job's first turn, when all jobs have started. */
static void join_turns(const char *run, int job, int jobs, int rank) {
    char own[256], next[256];
    snprintf(own, sizeof own, "/%s.%d.%d", run, job, rank);
    snprintf(next, sizeof next, "/%s.%d.%d", run, (job + 1) % jobs, rank);
    own_turn = sem_open(own, O_CREAT, 0600, 0), next_turn = sem_open(next, O_CREAT, 0600, 0);
    if (own_turn == SEM_FAILED || next_turn == SEM_FAILED) fail("cannot make a semaphore; is /dev/shm writable?");
    if (job > 0) await_turn();
    take_next_turn();
    sem_unlink(own);
}

/* Returns when no job has anything left to time. */
static void leave_turns(void) {
    take_next_turn();
    sem_post(next_turn);
}
