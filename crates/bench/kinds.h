/* The kinds of call that `compare.c` times, written as applications write them.
 *
 * A step sends `count` doubles from `source`, or from each of its parts, and receives into `target`. Every part of every
 * rank's source holds the same numbers, so that one check serves all kinds. */
#include <mpi.h>
#include <string.h>

#include "bare.h"
#include "turns.h"

#define WORLD MPI_COMM_WORLD
enum { WINDOW = 64, NEIGHBOURS = 6, LINE_DOUBLES = 8 };

static int rank, size, count;
static double *source, *target;
/* Made for each case: blocks of doubles with gaps as long, and a sum. */
static MPI_Datatype vector;
static MPI_Op user_sum;

/* The kinds between two ranks pair each of the first half with one of the second. One in the middle sits out. */
static int peer(void) { return size - 1 - rank; }
static int is_first(void) { return rank < peer(); }
static int is_second(void) { return rank > peer(); }

static void send(void) {
    if (piece_bytes) ring_send(rank, (char *)source, 8L * count);
    else MPI_Send(source, count, MPI_DOUBLE, peer(), 0, WORLD);
}

static void receive(void) {
    if (piece_bytes) ring_receive(peer(), (char *)target, 8L * count);
    else MPI_Recv(target, count, MPI_DOUBLE, peer(), 0, WORLD, MPI_STATUS_IGNORE);
}

static void round_trip(void (*send_one)(void), void (*receive_one)(void)) {
    if (is_first()) send_one();
    if (rank != peer()) receive_one();
    if (is_second()) send_one();
}

static void pingpong(long step) { round_trip(send, receive); }

/* A program writes each cache line that it sends, and reads each that it receives. */
static long stamp;

static void write_lines(double *numbers) {
    for (int i = 0; i < count; i += LINE_DOUBLES) numbers[i] = stamp;
}

static void read_lines(const double *numbers) {
    for (int i = 0; i < count; i += LINE_DOUBLES)
        if (numbers[i] != stamp) fail("wrong data arrived");
}

static void send_fresh(void) { write_lines(source), send(); }
static void receive_fresh(void) { receive(), read_lines(target); }
static void fresh(long step) { stamp = step, round_trip(send_fresh, receive_fresh); }

static void send_vector(void) { MPI_Send(source, 1, vector, peer(), 0, WORLD); }
static void receive_vector(void) { MPI_Recv(target, 1, vector, peer(), 0, WORLD, MPI_STATUS_IGNORE); }
static void strided(long step) { round_trip(send_vector, receive_vector); }

static void receive_any(void) {
    MPI_Recv(target, count, MPI_DOUBLE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
}

static void wildcard(long step) { round_trip(send, receive_any); }

static void receive_probed(void) {
    MPI_Status status;
    int length;
    MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    MPI_Get_count(&status, MPI_DOUBLE, &length);
    MPI_Recv(target, length, MPI_DOUBLE, status.MPI_SOURCE, status.MPI_TAG, WORLD, MPI_STATUS_IGNORE);
}

static void probe(long step) { round_trip(send, receive_probed); }

static void receive_polled(void) {
    MPI_Request request;
    MPI_Irecv(target, count, MPI_DOUBLE, peer(), 0, WORLD, &request);
    for (int is_done = 0; !is_done;) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
}

static void polled(long step) { round_trip(send, receive_polled); }

static void pass_signal(int is_sender) {
    if (is_sender) MPI_Send(NULL, 0, MPI_BYTE, peer(), WINDOW, WORLD);
    else MPI_Recv(NULL, 0, MPI_BYTE, peer(), WINDOW, WORLD, MPI_STATUS_IGNORE);
}

static void stream(long step) {
    MPI_Request requests[WINDOW];
    if (rank == peer()) return;
    for (long i = 0; i < WINDOW; i++) {
        if (is_first()) MPI_Isend(source, count, MPI_DOUBLE, peer(), 0, WORLD, requests + i);
        else MPI_Irecv(target + i * count, count, MPI_DOUBLE, peer(), 0, WORLD, requests + i);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    pass_signal(is_second());
}

/* A window of messages arrives before its receives, which take it in reverse. */
static void unexpected(long step) {
    MPI_Request requests[WINDOW];
    if (rank == peer()) return;
    for (int tag = 0; is_first() && tag < WINDOW; tag++)
        MPI_Isend(source, count, MPI_DOUBLE, peer(), tag, WORLD, requests + tag);
    pass_signal(is_first());
    for (long tag = WINDOW - 1; is_second() && tag >= 0; tag--)
        MPI_Recv(target + tag * count, count, MPI_DOUBLE, peer(), tag, WORLD, MPI_STATUS_IGNORE);
    if (is_first()) MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    pass_signal(is_second());
}

static void halo(long step) {
    MPI_Request requests[2 * NEIGHBOURS];
    stamp = step;
    for (long i = 0; i < NEIGHBOURS; i++)
        MPI_Irecv(target + i * count, count, MPI_DOUBLE, (rank + size - 1 - i % (size - 1)) % size, i, WORLD, requests + i);
    for (long i = 0; i < NEIGHBOURS; i++) {
        write_lines(source + i * count);
        MPI_Isend(source + i * count, count, MPI_DOUBLE, (rank + 1 + i % (size - 1)) % size, i, WORLD,
                  requests + NEIGHBOURS + i);
    }
    MPI_Waitall(2 * NEIGHBOURS, requests, MPI_STATUSES_IGNORE);
    for (long i = 0; i < NEIGHBOURS; i++) read_lines(target + i * count);
}

static void sendrecv(long step) {
    MPI_Sendrecv(source, count, MPI_DOUBLE, (rank + 1) % size, 0, target, count, MPI_DOUBLE, (rank + size - 1) % size, 0,
                 WORLD, MPI_STATUS_IGNORE);
}

/* The root moves on with each step, so that one call cannot overlap the next. */
static void bcast(long step) { MPI_Bcast(step % size == rank ? source : target, count, MPI_DOUBLE, step % size, WORLD); }
static void reduce(long step) { MPI_Reduce(source, target, count, MPI_DOUBLE, MPI_SUM, step % size, WORLD); }
static void gather(long step) { MPI_Gather(source, count, MPI_DOUBLE, target, count, MPI_DOUBLE, step % size, WORLD); }
static void scatter(long step) { MPI_Scatter(source, count, MPI_DOUBLE, target, count, MPI_DOUBLE, step % size, WORLD); }
static void barrier(long step) { MPI_Barrier(WORLD); }
static void allreduce(long step) { MPI_Allreduce(source, target, count, MPI_DOUBLE, MPI_SUM, WORLD); }
static void user_op(long step) { MPI_Allreduce(source, target, count, MPI_DOUBLE, user_sum, WORLD); }
static void maxloc(long step) { MPI_Allreduce(source, target, (count + 1) / 2, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD); }
static void reduce_scatter(long step) { MPI_Reduce_scatter_block(source, target, count, MPI_DOUBLE, MPI_SUM, WORLD); }
static void allgather(long step) { MPI_Allgather(source, count, MPI_DOUBLE, target, count, MPI_DOUBLE, WORLD); }
static void alltoall(long step) { MPI_Alltoall(source, count, MPI_DOUBLE, target, count, MPI_DOUBLE, WORLD); }

/* The barrier keeps rank 0, which needs no other rank, from running ahead. */
static void scan(long step) { MPI_Scan(source, target, count, MPI_DOUBLE, MPI_SUM, WORLD), MPI_Barrier(WORLD); }

static void iallreduce(long step) {
    MPI_Request request;
    MPI_Iallreduce(source, target, count, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void add(void *in, void *inout, int *length, MPI_Datatype *type) {
    for (int i = 0; i < *length; i++) ((double *)inout)[i] += ((double *)in)[i];
}

/* Which ranks end with data, and how many times the source it is. */
enum result { PAIRED, SECOND, COPY, SUM, PREFIX, VALUES };
/* For `parts`: as many as there are ranks. */
enum { RANKS = -1 };

static const struct kind {
    const char *name;
    void (*step)(long);
    enum result result;
    /* The parts of the target, and the messages or calls that a step's time is divided among. */
    int parts, messages;
    /* The doubles in each block of `vector`. */
    int block;
} KINDS[] = {
    {"pingpong", pingpong, PAIRED, 1, 2},
    {"fresh", fresh, PAIRED, 1, 2},
    {"vector1", strided, PAIRED, 1, 2, 1},
    {"vector7", strided, PAIRED, 1, 2, 7},
    {"vector64", strided, PAIRED, 1, 2, 64},
    {"wildcard", wildcard, PAIRED, 1, 2},
    {"probe", probe, PAIRED, 1, 2},
    {"polled", polled, PAIRED, 1, 2},
    {"stream", stream, SECOND, WINDOW, WINDOW},
    {"unexpected", unexpected, SECOND, WINDOW, WINDOW},
    {"halo", halo, COPY, NEIGHBOURS, 1},
    {"sendrecv", sendrecv, COPY, 1, 1},
    {"barrier", barrier, COPY, 1, 1},
    {"bcast", bcast, COPY, 1, 1},
    {"reduce", reduce, SUM, 1, 1},
    {"allreduce", allreduce, SUM, 1, 1},
    {"iallreduce", iallreduce, SUM, 1, 1},
    {"userop", user_op, SUM, 1, 1},
    {"maxloc", maxloc, VALUES, 1, 1},
    {"reduce_scatter", reduce_scatter, SUM, 1, 1},
    {"scan", scan, PREFIX, 1, 1},
    {"gather", gather, COPY, RANKS, 1},
    {"scatter", scatter, COPY, 1, 1},
    {"allgather", allgather, COPY, RANKS, 1},
    {"alltoall", alltoall, COPY, RANKS, 1},
};
