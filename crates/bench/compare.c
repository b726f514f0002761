/* One standard MPI program for `compare` to time on every runtime:
 *
 *     compare.c RUN JOB JOBS TURNS BATCH_SECONDS OFFSET PIECE_BYTES RING_PIECES [TEST BYTES]...
 *
 * In each turn it prints "TEST BYTES MICROSECONDS BEFORE AFTER": the median of a few batches, each timed on its slowest
 * rank, and the cores' distance on either side of them. The data is checked afterwards. `fresh` is `pingpong` as a
 * program does it: the sender writes every cache line first, and the receiver reads it. Unless PIECE_BYTES is 0, those
 * two tests go through a bare ring. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bare.h"
#include "turns.h"

#define WORLD MPI_COMM_WORLD
enum { BATCHES = 3, WINDOW = 64, LINE_DOUBLES = 8 };
enum test { PINGPONG, FRESH, STREAM, ALLREDUCE, BCAST, ALLTOALL, BARRIER, TESTS };
static const char *const NAMES[TESTS] = {"pingpong", "fresh", "stream", "allreduce", "bcast", "alltoall", "barrier"};

static int rank, size;
static double *source, *target;

static void send_to(int peer, int count, int is_fresh, long number) {
    for (int i = 0; is_fresh && i < count; i += LINE_DOUBLES) source[i] = number;
    if (piece_bytes) ring_send(rank, (char *)source, 8L * count);
    else MPI_Send(source, count, MPI_DOUBLE, peer, 0, WORLD);
}

static void receive_from(int peer, int count, int is_fresh, long number) {
    if (piece_bytes) ring_receive(peer, (char *)target, 8L * count);
    else MPI_Recv(target, count, MPI_DOUBLE, peer, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; is_fresh && i < count; i += LINE_DOUBLES)
        if (target[i] != number) fail("wrong data arrived");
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

static void sample(enum test test, long bytes, long steps) {
    double times[BATCHES];
    batch(test, bytes / 8, steps); /* The other jobs have emptied the caches. */
    double before = distance(rank);
    for (int i = 0; i < BATCHES; i++) {
        double time = batch(test, bytes / 8, steps) / steps / (test <= FRESH ? 2 : test == STREAM ? WINDOW : 1);
        int place = i;
        for (; place > 0 && times[place - 1] > time; place--) times[place] = times[place - 1];
        times[place] = time;
    }
    double after = distance(rank);
    if (rank == 0) printf("%s %ld %f %f %f\n", NAMES[test], bytes, 1e6 * times[BATCHES / 2], before, after);
}

static void measure(enum test test, long bytes, int turns, double batch_seconds, long offset) {
    long count = bytes / 8, parts = test == STREAM ? WINDOW : test == ALLTOALL ? size : 1, steps = size;
    long room = ((offset + bytes * parts) | 4095) + 1;
    char *source_pages = aligned_alloc(4096, room), *target_pages = aligned_alloc(4096, room);
    if (!source_pages || !target_pages) fail("out of memory; give smaller --sizes");
    source = (double *)(source_pages + offset), target = (double *)(target_pages + offset);
    for (long i = 0; i < count * parts; i++) source[i] = i % count % 97 + 1, target[i] = 0;

    batch(test, count, steps);
    /* It takes two long batches, since one may have been interrupted. */
    while (batch(test, count, steps) < batch_seconds / 2 || batch(test, count, steps) < batch_seconds / 2) steps *= 2;
    for (int turn = 0; turn < turns; turn++) {
        take_next_turn();
        sample(test, bytes, steps);
    }
    take_next_turn();
    int has_data = test > STREAM || rank == size - 1 || (test <= FRESH && rank == 0);
    for (long i = 0; has_data && i < count * parts; i++)
        if (target[i] != source[i] * (test == ALLREDUCE ? size : 1)) fail("wrong data arrived");
    free(source_pages), free(target_pages);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    char path[256];
    snprintf(path, sizeof path, "/dev/shm/%s.%s", argv[1], argv[2]);
    map_shared(path, size);
    piece_bytes = atol(argv[7]), ring_pieces = atol(argv[8]);
    join_turns(argv[1], atoi(argv[2]), atoi(argv[3]), rank);
    if (piece_bytes && !shared) fail("a ring needs two ranks on this machine");
    for (int word = 9; word + 1 < argc; word += 2)
        for (enum test test = 0; test < TESTS; test++)
            if (!strcmp(argv[word], NAMES[test]))
                measure(test, atol(argv[word + 1]), atoi(argv[4]), atof(argv[5]), atol(argv[6]));
    fflush(stdout);
    leave_turns();
    return MPI_Finalize();
}
