/* One standard MPI program for `compare` to time on every runtime: compare.c FILE TEST...
 *
 * It prints "TEST BYTES MICROSECONDS BEFORE AFTER": the median of several batches, each timed on its slowest rank, and
 * the cores' distance on either side of them. The data is checked afterwards. `fresh` is `pingpong` as a program does
 * it: the sender writes every cache line first, and the receiver reads it. */
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define WORLD MPI_COMM_WORLD
enum { BATCHES = 7, WINDOW = 64, MAX_STREAM_BYTES = 256 << 10, LINE_DOUBLES = 8, BOUNCES = 500 };
enum test { PINGPONG, FRESH, STREAM, ALLREDUCE, BCAST, ALLTOALL, BARRIER, TESTS };
static const char *const NAMES[TESTS] = {"pingpong", "fresh", "stream", "allreduce", "bcast", "alltoall", "barrier"};
static const double BATCH_SECONDS = 0.002;

static int rank, size;
static double *source, *target;
static atomic_long *bounces; /* In FILE, if there are two ranks and both can open it. */

/* Microseconds for a cache line to pass between the two ranks with no library in the way, or 0 if that is unknown. */
static double distance(void) {
    static long turn;
    double least = 0;
    for (int i = 0; bounces && i < BATCHES; i++) {
        double seconds = -MPI_Wtime();
        for (long end = turn + 2 * BOUNCES; turn < end; turn += 2) {
            /* Relaxed, and paired with nothing, because the count is all that is shared. */
            for (long spins = 1; atomic_load_explicit(bounces, memory_order_relaxed) != turn + rank; spins++)
                if (spins % 4096 == 0) sched_yield(); /* The ranks may have one core between them. */
            atomic_store_explicit(bounces, turn + rank + 1, memory_order_relaxed);
        }
        seconds += MPI_Wtime();
        if (i == 0 || seconds < least) least = seconds;
    }
    return 1e6 * least / (2 * BOUNCES);
}

static void send_to(int peer, int count, int is_fresh, long number) {
    for (int i = 0; is_fresh && i < count; i += LINE_DOUBLES) source[i] = number;
    MPI_Send(source, count, MPI_DOUBLE, peer, 0, WORLD);
}

static void receive_from(int peer, int count, int is_fresh, long number) {
    MPI_Recv(target, count, MPI_DOUBLE, peer, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; is_fresh && i < count; i += LINE_DOUBLES)
        if (target[i] != number) MPI_Abort(WORLD, 2);
}

static void step(enum test test, int count, long number) {
    MPI_Request requests[WINDOW];
    int peer = size - 1 - rank, is_end = rank == 0 || peer == 0;
    switch (test) {
    case PINGPONG:
    case FRESH:
        if (rank == 0) send_to(peer, count, test == FRESH, number);
        if (is_end) receive_from(peer, count, test == FRESH, number);
        if (peer == 0) send_to(peer, count, test == FRESH, number);
        break;
    case STREAM:
        if (!is_end) break;
        for (long i = 0; i < WINDOW; i++) {
            if (rank == 0) MPI_Isend(source, count, MPI_DOUBLE, peer, 0, WORLD, requests + i);
            else MPI_Irecv(target + i * count, count, MPI_DOUBLE, peer, 0, WORLD, requests + i);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
        else MPI_Send(NULL, 0, MPI_BYTE, peer, 1, WORLD);
        break;
    case ALLREDUCE: MPI_Allreduce(source, target, count, MPI_DOUBLE, MPI_SUM, WORLD); break;
    case BCAST: MPI_Bcast(number % size == rank ? source : target, count, MPI_DOUBLE, number % size, WORLD); break;
    case ALLTOALL: MPI_Alltoall(source, count, MPI_DOUBLE, target, count, MPI_DOUBLE, WORLD); break;
    default: MPI_Barrier(WORLD);
    }
}

static double batch(enum test test, int count, long steps) {
    MPI_Barrier(WORLD);
    double seconds = -MPI_Wtime();
    for (long number = 0; number < steps; number++) step(test, count, number);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

static void measure(enum test test, long bytes) {
    long count = bytes / 8, parts = test == STREAM ? WINDOW : test == ALLTOALL ? size : 1, steps = size;
    source = aligned_alloc(4096, (bytes * parts | 4095) + 1), target = aligned_alloc(4096, (bytes * parts | 4095) + 1);
    if (!source || !target) MPI_Abort(WORLD, 1);
    for (long i = 0; i < count * parts; i++) source[i] = i % count % 97 + 1, target[i] = 0;

    double times[BATCHES];
    batch(test, count, steps);
    while (batch(test, count, steps) < BATCH_SECONDS / 2) steps *= 2;
    double before = distance();
    for (int i = 0; i < BATCHES; i++) {
        double time = batch(test, count, steps) / steps / (test <= FRESH ? 2 : test == STREAM ? WINDOW : 1);
        int place = i;
        for (; place > 0 && times[place - 1] > time; place--) times[place] = times[place - 1];
        times[place] = time;
    }
    double after = distance();
    int has_data = test > STREAM || rank == size - 1 || (test <= FRESH && rank == 0);
    for (long i = 0; has_data && i < count * parts; i++)
        if (target[i] != source[i] * (test == ALLREDUCE ? size : 1)) MPI_Abort(WORLD, 2);
    if (rank == 0) printf("%s %ld %f %f %f\n", NAMES[test], bytes, 1e6 * times[BATCHES / 2], before, after);
    free(source), free(target);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    void *shared = mmap(NULL, sizeof *bounces, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    int is_shared = size == 2 && shared != MAP_FAILED;
    MPI_Allreduce(MPI_IN_PLACE, &is_shared, 1, MPI_INT, MPI_MIN, WORLD);
    if (is_shared) bounces = shared;
    for (int word = 2; word < argc; word++)
        for (enum test test = 0; test < TESTS; test++) {
            if (strcmp(argv[word], NAMES[test])) continue;
            if (test == BARRIER) measure(test, 0);
            else for (long bytes = 8; bytes <= (test == STREAM || size > 2 ? MAX_STREAM_BYTES : 16 << 20); bytes *= 8) measure(test, bytes);
        }
    return MPI_Finalize();
}
