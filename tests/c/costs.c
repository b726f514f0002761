/* Work whose instructions are counted for two values of N. It runs on one rank, so that no waiting is counted. */
#include <stddef.h>

#include "require.h"

static const int one = 1;

/* Visits each of 0 to n - 1 once, far from the one before. The factor is a prime. */
static int scattered(int i, int n) { return (int)(i * 7919L % n); }

/* Posts n receives of an int, each with its index as its tag. */
static MPI_Request *post_receives(int *values, int n) {
    MPI_Request *requests = allocate(n, sizeof *requests);
    for (int i = 0; i < n; i++) MPI_Irecv(&values[i], 1, MPI_INT, 0, i, WORLD, &requests[i]);
    return requests;
}

static void finish_receive(int tag) { MPI_Ssend(&one, 1, MPI_INT, 0, tag, WORLD); }

/* The tests from here on must cost in proportion to N. */

static void cancel(int n) {
    MPI_Request *requests = post_receives(allocate(n, sizeof(int)), n);
    for (int i = 0; i < n; i++) {
        MPI_Status status;
        int is_cancelled;
        MPI_Cancel(&requests[scattered(i, n)]);
        MPI_Wait(&requests[scattered(i, n)], &status);
        MPI_Test_cancelled(&status, &is_cancelled);
        REQUIRE(is_cancelled);
    }
}

/* N - 1 freed receives stay pending while N others are freed and finish. */
static void freed(int n) {
    int *values = allocate(n, sizeof *values);
    MPI_Request request;
    for (int i = 0; i < n - 1; i++) {
        MPI_Irecv(&values[i], 1, MPI_INT, 0, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
    for (int i = 0; i < n; i++) {
        MPI_Irecv(&values[n - 1], 1, MPI_INT, 0, 0, SELF, &request);
        MPI_Ssend(&one, 1, MPI_INT, 0, 0, SELF);
        MPI_Request_free(&request);
    }
    for (int i = 0; i < n - 1; i++) finish_receive(0);
    for (int i = 0; i < n; i++) REQUIRE(values[i] == 1);
}

/* N sends are freed before any is received. */
static void freed_sends(int n) {
    for (int i = 0; i < n; i++) {
        MPI_Request request;
        MPI_Issend(&one, 1, MPI_INT, 0, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
    for (int i = 0; i < n; i++) {
        int value = 0;
        MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        REQUIRE(value == 1);
    }
}

/* MPI_Finalize finds a message that was never received on each of N communicators. */
static void strays(int n) {
    for (int i = 0; i < n; i++) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        REQUIRE(MPI_Send(&one, 1, MPI_INT, 0, 0, comm) == MPI_SUCCESS);
    }
}

/* Two arrays of finished requests are emptied in turn, one by MPI_Waitany and one by MPI_Testany. */
static void any(int n) {
    int *values = allocate(2 * n, sizeof *values);
    MPI_Request *requests = post_receives(values, 2 * n);
    int index, flag;
    for (int i = 0; i < 2 * n; i++) finish_receive(i);
    for (int i = 0; i < n; i++) {
        MPI_Waitany(n, requests, &index, MPI_STATUS_IGNORE);
        values[index]++;
        MPI_Testany(n, requests + n, &index, &flag, MPI_STATUS_IGNORE);
        REQUIRE(flag);
        values[n + index]++;
    }
    for (int i = 0; i < 2 * n; i++) REQUIRE(values[i] == 2);
    MPI_Waitany(n, requests, &index, MPI_STATUS_IGNORE);
    REQUIRE(index == MPI_UNDEFINED);
}

/* Each message is sent just before the MPI_Waitany that takes it. */
static void any_in_order(int n) {
    MPI_Request *requests = post_receives(allocate(n, sizeof(int)), n);
    for (int i = 0; i < n; i++) {
        int index;
        MPI_Send(&one, 1, MPI_INT, 0, i, WORLD);
        MPI_Waitany(n, requests, &index, MPI_STATUS_IGNORE);
        REQUIRE(index == i);
    }
}

static void testall(int n) {
    MPI_Request *requests = post_receives(allocate(n, sizeof(int)), n);
    for (int i = 0; i < n; i++) {
        int flag;
        finish_receive(i);
        MPI_Testall(n, requests, &flag, MPI_STATUSES_IGNORE);
        REQUIRE(flag == (i == n - 1));
    }
}

/* One MPI_Waitall reports N truncated receives. */
static void failures(int n) {
    const int two[2] = {0};
    MPI_Status *statuses = allocate(n, sizeof *statuses);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Request *requests = post_receives(allocate(n, sizeof(int)), n);
    for (int i = 0; i < n; i++) MPI_Ssend(two, 2, MPI_INT, 0, i, WORLD);
    REQUIRE(MPI_Waitall(n, requests, statuses) == MPI_ERR_IN_STATUS);
    for (int i = 0; i < n; i++) REQUIRE(statuses[i].MPI_ERROR == MPI_ERR_TRUNCATE);
}

/* Each of N types is a struct of the one before and one more int. */
static void nested_types(int n) {
    int *spread = allocate(2 * n + 1, sizeof *spread);
    int *packed = allocate(n + 1, sizeof *packed);
    MPI_Datatype type = MPI_INT;
    for (int i = 1; i <= n; i++) {
        const int lengths[] = {1, 1};
        const MPI_Aint offsets[] = {0, 2 * i * sizeof(int)};
        MPI_Datatype fields[] = {type, MPI_INT};
        MPI_Type_create_struct(2, lengths, offsets, fields, &type);
        if (i > 1) MPI_Type_free(&fields[0]);
        spread[2 * i] = i;
    }
    MPI_Type_commit(&type);
    MPI_Sendrecv(spread, 1, type, 0, 0, packed, n + 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_free(&type);
    for (int i = 0; i <= n; i++) REQUIRE(packed[i] == i);
}

/* The tests from here on must cost the same for any N. */

/* One particle is received into room for N. */
static void roomy_receive(int n) {
    struct particle { double position[3]; int id; } sent = {{0}, 0};
    struct particle *received = malloc(n * sizeof *received);
    const int lengths[] = {3, 1};
    const MPI_Aint offsets[] = {0, offsetof(struct particle, id)};
    const MPI_Datatype fields[] = {MPI_DOUBLE, MPI_INT};
    MPI_Datatype type;
    MPI_Type_create_struct(2, lengths, offsets, fields, &type);
    MPI_Type_commit(&type);
    for (sent.id = 0; sent.id < 100; sent.id++) {
        MPI_Sendrecv(&sent, 1, type, 0, 0, received, n, type, 0, 0, WORLD, MPI_STATUS_IGNORE);
        REQUIRE(received->id == sent.id);
    }
}

static void long_vector(int n) {
    MPI_Datatype type;
    MPI_Aint lower_bound, extent;
    MPI_Type_vector(n, 1, 2, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    MPI_Type_get_extent(type, &lower_bound, &extent);
    REQUIRE(lower_bound == 0 && extent == 8 * (2L * n - 1));
}

static void add_ends(void *left, void *right, int *count, MPI_Datatype *type) {
    MPI_Aint lower_bound, extent;
    MPI_Type_get_extent(*type, &lower_bound, &extent);
    size_t last = extent / sizeof(int) - 1;
    REQUIRE(*count == 1);
    ((int *)right)[0] += ((int *)left)[0];
    ((int *)right)[last] += ((int *)left)[last];
}

/* A user's operation reduces two ints that lie N apart. */
static void sparse_reduction(int n) {
    int *ends = malloc((n + 2) * sizeof *ends);
    MPI_Datatype type;
    MPI_Op op;
    MPI_Type_vector(2, 1, n, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Op_create(add_ends, 1, &op);
    ends[0] = ends[n] = 1;
    ends[1] = ends[n + 1] = 0;
    for (int i = 0; i < 100; i++) MPI_Reduce_local(ends, ends + 1, 1, type, op);
    REQUIRE(ends[1] == 100 && ends[n + 1] == 100);
}

/* A halo exchange along each dimension of a cube, within one array if `is_shared`, or else between two. */
static void faces(int is_shared) {
    enum { N = 64 };
    int sizes[3] = {N, N, N}, *from = allocate(2 * N * N * N, sizeof(int)), *to = is_shared ? from : from + N * N * N;
    for (int d = 0; d < 3; d++) {
        int lengths[3] = {N - 2, N - 2, N - 2}, starts[3] = {1, 1, 1};
        MPI_Datatype face, ghost;
        lengths[d] = 1;
        MPI_Type_create_subarray(3, sizes, lengths, starts, MPI_ORDER_C, MPI_INT, &face);
        starts[d] = N - 1;
        MPI_Type_create_subarray(3, sizes, lengths, starts, MPI_ORDER_C, MPI_INT, &ghost);
        MPI_Type_commit(&face);
        MPI_Type_commit(&ghost);
        for (int i = 0; i < 20; i++) MPI_Sendrecv(from, 1, face, 0, 0, to, 1, ghost, 0, 0, SELF, MPI_STATUS_IGNORE);
    }
}

/* N ranks are split into grids of up to 12 dimensions. */
static void dims_create(int n) {
    for (int count = 1; count <= 12; count++) {
        int dims[12] = {0};
        long product = 1;
        MPI_Dims_create(n, count, dims);
        for (int i = 0; i < count; i++) product *= dims[i];
        REQUIRE(product == n);
    }
}

int main(int argc, char **argv) {
    static const struct test tests[] = {
        {"cancel", cancel},
        {"freed", freed},
        {"freed_sends", freed_sends},
        {"strays", strays},
        {"any", any},
        {"any_in_order", any_in_order},
        {"testall", testall},
        {"failures", failures},
        {"nested_types", nested_types},
        {"roomy_receive", roomy_receive},
        {"long_vector", long_vector},
        {"sparse_reduction", sparse_reduction},
        {"faces", faces},
        {"dims_create", dims_create},
    };
    return run_named(tests, LENGTH(tests), argc, argv);
}
