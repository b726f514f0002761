/* Many operations outstanding at once. Rank 0 sends to rank 1. */
#include <sys/resource.h>

#include "require.h"

static void receive_in_order(int n) {
    for (long i = 0; i < n; i++) {
        long value;
        MPI_Recv(&value, 1, MPI_LONG, 0, 0, WORLD, MPI_STATUS_IGNORE);
        REQUIRE(value == i);
    }
}

/* N messages of 8 bytes are sent before any is received, so all must fit the budget for unexpected messages. */
static void unexpected(int n) {
    for (long i = 0; world_rank() == 0 && i < n; i++) MPI_Send(&i, 1, MPI_LONG, 1, 0, WORLD);
    MPI_Barrier(WORLD);
    if (world_rank() == 1) receive_in_order(n);
}

static long *numbers(int n) {
    long *values = allocate(n, sizeof *values);
    for (int i = 0; i < n; i++) values[i] = i;
    return values;
}

/* The same, with each send freed as soon as it has started. */
static void fire_and_forget(int n) {
    long *values = numbers(n);
    for (int i = 0; world_rank() == 0 && i < n; i++) {
        MPI_Request request;
        MPI_Isend(&values[i], 1, MPI_LONG, 1, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
    MPI_Barrier(WORLD);
    if (world_rank() == 1) receive_in_order(n);
    MPI_Barrier(WORLD);
}

static long peak_resident_bytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
}

/* Rank 1 prints how many bytes it holds for each of N synchronous sends that wait for their receives. */
static void pending_sends(int n) {
    if (world_rank() == 0) {
        long *values = numbers(n);
        MPI_Request *requests = allocate(n + 1, sizeof *requests);
        MPI_Barrier(WORLD);
        for (int i = 0; i < n; i++) MPI_Issend(&values[i], 1, MPI_LONG, 1, 0, WORLD, &requests[i]);
        MPI_Issend(NULL, 0, MPI_LONG, 1, 1, WORLD, &requests[n]);
        MPI_Waitall(n + 1, requests, MPI_STATUSES_IGNORE);
    } else {
        long before = peak_resident_bytes();
        MPI_Barrier(WORLD);
        /* Messages do not overtake each other, so all the others have arrived once the last one has. */
        MPI_Recv(NULL, 0, MPI_LONG, 0, 1, WORLD, MPI_STATUS_IGNORE);
        printf("%ld\n", (peak_resident_bytes() - before) / n);
        receive_in_order(n);
    }
}

/* N barriers and N sums are outstanding. Rank 1 starts its own only when rank 0 has started them all. */
static void collectives(int n) {
    long *values = numbers(n);
    long *sums = allocate(n, sizeof *sums);
    MPI_Request *requests = allocate(2 * n, sizeof *requests);
    if (world_rank() == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < n; i++) {
        MPI_Ibarrier(WORLD, &requests[2 * i]);
        MPI_Iallreduce(&values[i], &sums[i], 1, MPI_LONG, MPI_SUM, WORLD, &requests[2 * i + 1]);
    }
    if (world_rank() == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    MPI_Waitall(2 * n, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < n; i++) REQUIRE(sums[i] == (long)i * world_size());
}

/* The part of polled_collectives whose instructions are counted. It is not static, so that it keeps its name. */
__attribute__((noinline)) void start_and_poll(MPI_Request *requests, long *sums, int n) {
    for (int i = 0; i < n; i++) {
        int flag;
        MPI_Ibarrier(WORLD, &requests[2 * i]);
        MPI_Iallreduce(MPI_IN_PLACE, &sums[i], 1, MPI_LONG, MPI_SUM, WORLD, &requests[2 * i + 1]);
        MPI_Test(&requests[2 * i], &flag, MPI_STATUS_IGNORE);
        REQUIRE(!flag || world_rank() == 1);
    }
}

/* Rank 0 polls after each collective that it starts, and none can finish, since rank 1 has not started yet. */
static void polled_collectives(int n) {
    long *sums = numbers(n);
    MPI_Request *requests = allocate(2 * n, sizeof *requests);
    if (world_rank() == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    start_and_poll(requests, sums, n);
    if (world_rank() == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    MPI_Waitall(2 * n, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < n; i++) REQUIRE(sums[i] == (long)i * world_size());
}

/* N receives finish in scattered order, and each of the calls on several requests takes a share of them. */
static void long_array(int n) {
    int *values = allocate(n, sizeof *values);
    int *indices = allocate(n, sizeof *indices);
    MPI_Request *requests = allocate(n, sizeof *requests);
    for (int i = 0; world_rank() == 0 && i < n; i++) {
        int tag = (int)(i * 7919L % n);
        MPI_Ssend(&tag, 1, MPI_INT, 1, tag, WORLD);
    }
    if (world_rank() != 1) return;
    for (int i = 0; i < n; i++) MPI_Irecv(&values[i], 1, MPI_INT, 0, i, WORLD, &requests[i]);
    for (int call = 0, taken = 0; taken < n; call++) {
        int count = 1;
        if (call % 4 == 0) MPI_Waitany(n, requests, indices, MPI_STATUS_IGNORE);
        if (call % 4 == 1) MPI_Testany(n, requests, indices, &count, MPI_STATUS_IGNORE);
        if (call % 4 == 2) MPI_Waitsome(n, requests, &count, indices, MPI_STATUSES_IGNORE);
        if (call % 4 == 3) MPI_Testsome(n, requests, &count, indices, MPI_STATUSES_IGNORE);
        REQUIRE(count >= (call % 2 == 0));
        for (int i = 0; i < count; i++) {
            REQUIRE(values[indices[i]] == indices[i] && requests[indices[i]] == MPI_REQUEST_NULL);
            values[indices[i]] = -1;
        }
        taken += count;
    }
}

int main(int argc, char **argv) {
    static const struct test tests[] = {
        {"unexpected", unexpected},
        {"fire_and_forget", fire_and_forget},
        {"pending_sends", pending_sends},
        {"collectives", collectives},
        {"polled_collectives", polled_collectives},
        {"long_array", long_array},
    };
    return run_named(tests, LENGTH(tests), argc, argv);
}
