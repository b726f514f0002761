/* A call whose send and receive buffers overlap gives what it gives with separate ones. */
#include "require.h"

enum { MAX_RANKS = 8, CALLS = 19 };
static int rank, size, is_blocking;
static MPI_Comm ring;

#define EITHER(blocking, starting, ...)            \
    if (is_blocking) blocking(__VA_ARGS__);        \
    else {                                         \
        starting(__VA_ARGS__, &request);           \
        MPI_Wait(&request, MPI_STATUS_IGNORE);     \
    }                                              \
    break

static void add(void *left, void *right, int *count, MPI_Datatype *type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(*type, &lower, &extent);
    for (long i = 0; i < *count; i++) ((int *)right)[i * extent / 4] += ((int *)left)[i * extent / 4];
}

/* Each part has `n` elements. Those of the varying forms lie in reverse order, with a gap as long after each. */
static void call(int which, int *from, int *to, int n, MPI_Datatype type, MPI_Op op) {
    int counts[MAX_RANKS], at[MAX_RANKS], bytes[MAX_RANKS], next = (rank + 1) % size, previous = (rank + size - 1) % size;
    MPI_Aint lower, extent, wide[MAX_RANKS];
    MPI_Datatype types[MAX_RANKS];
    MPI_Request request;
    MPI_Type_get_extent(type, &lower, &extent);
    for (int i = 0; i < size; i++) {
        counts[i] = n;
        types[i] = type;
        at[i] = 2 * n * (size - 1 - i);
        wide[i] = bytes[i] = at[i] * extent;
    }
    switch (which) {
    case 0: EITHER(MPI_Allreduce, MPI_Iallreduce, from, to, n, type, op, WORLD);
    case 1: EITHER(MPI_Reduce, MPI_Ireduce, from, to, n, type, op, 1, WORLD);
    case 2: EITHER(MPI_Scan, MPI_Iscan, from, to, n, type, op, WORLD);
    case 3: EITHER(MPI_Exscan, MPI_Iexscan, from, to, n, type, op, WORLD);
    case 4: EITHER(MPI_Reduce_scatter, MPI_Ireduce_scatter, from, to, counts, type, op, WORLD);
    case 5: EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, from, to, n, type, op, WORLD);
    case 6: EITHER(MPI_Gather, MPI_Igather, from, n, type, to, n, type, 1, WORLD);
    case 7: EITHER(MPI_Gatherv, MPI_Igatherv, from, n, type, to, counts, at, type, 1, WORLD);
    case 8: EITHER(MPI_Scatter, MPI_Iscatter, from, n, type, to, n, type, 1, WORLD);
    case 9: EITHER(MPI_Scatterv, MPI_Iscatterv, from, counts, at, type, to, n, type, 1, WORLD);
    case 10: EITHER(MPI_Allgather, MPI_Iallgather, from, n, type, to, n, type, WORLD);
    case 11: EITHER(MPI_Allgatherv, MPI_Iallgatherv, from, n, type, to, counts, at, type, WORLD);
    case 12: EITHER(MPI_Alltoall, MPI_Ialltoall, from, n, type, to, n, type, WORLD);
    case 13: EITHER(MPI_Alltoallv, MPI_Ialltoallv, from, counts, at, type, to, counts, at, type, WORLD);
    case 14: EITHER(MPI_Alltoallw, MPI_Ialltoallw, from, counts, bytes, types, to, counts, bytes, types, WORLD);
    case 15: EITHER(MPI_Neighbor_allgather, MPI_Ineighbor_allgather, from, n, type, to, n, type, ring);
    case 16: EITHER(MPI_Neighbor_alltoallw, MPI_Ineighbor_alltoallw, from, counts, wide, types, to, counts, wide, types, ring);
    case 17:
        if (is_blocking) MPI_Reduce_local(from, to, n, type, op);
        else MPI_Neighbor_alltoall(from, n, type, to, n, type, ring);
        break;
    default:
        if (is_blocking) MPI_Sendrecv(from, n, type, next, 0, to, n, type, previous, 0, WORLD, MPI_STATUS_IGNORE);
        else {
            MPI_Isendrecv(from, n, type, next, 0, to, n, type, previous, 0, WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
    }
}

static void compare(int n, MPI_Datatype type, MPI_Op op) {
    int ints = (4 * size + 2) * n + 4, shifts[] = {0, 1, -1, 2, n, -n};
    int *shared = allocate(ints, sizeof(int)), *input = allocate(ints, sizeof(int)), *proper = allocate(ints, sizeof(int));
    for (int i = 0; i < ints; i++) input[i] = 1000 * rank + i % 997;
    for (int which = 0; which < CALLS; which++)
        for (int s = 0; s < LENGTH(shifts); s++) {
            int from = n + 1, to = from + shifts[s];
            memcpy(shared, input, ints * sizeof(int));
            memcpy(proper, input, ints * sizeof(int));
            call(which, input + from, proper + to, n, type, op);
            call(which, shared + from, shared + to, n, type, op);
            if (memcmp(shared, proper, ints * sizeof(int))) {
                fprintf(stderr, "call %d is wrong with a shift of %d\n", which, shifts[s]);
                exit(1);
            }
        }
}

static void all(int n) {
    MPI_Datatype every_other;
    MPI_Op own;
    rank = world_rank();
    size = world_size();
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &every_other);
    MPI_Type_commit(&every_other);
    MPI_Op_create(add, 1, &own);
    for (is_blocking = 0; is_blocking < 2; is_blocking++) {
        compare(n, MPI_INT, is_blocking ? MPI_SUM : own);
        compare(n, every_other, own);
    }
}

/* A box of a cube of CELL-int cells, or a vector of them with any stride. */
enum { SIDE = 4, CELL = 1000, INTS = 4 * SIDE * SIDE * SIDE * CELL };

static MPI_Datatype some_cells(MPI_Datatype cell, const int lengths[3], int *first) {
    int sizes[3] = {SIDE, SIDE, SIDE}, starts[3];
    MPI_Datatype type;
    *first = 2 * SIDE * SIDE * SIDE * CELL;
    for (int d = 0; d < 3; d++) starts[d] = rand() % (SIDE - lengths[d] + 1);
    if (rand() % 3) MPI_Type_create_subarray(3, sizes, lengths, starts, MPI_ORDER_C, cell, &type);
    else {
        int stride = (lengths[2] + rand() % 4) * (rand() % 2 ? 1 : -1);
        MPI_Type_vector(lengths[0] * lengths[1], lengths[2], stride, cell, &type);
        *first += rand() % 16 * CELL;
    }
    MPI_Type_commit(&type);
    return type;
}

/* On two ranks. Rank 1 receives late, so that rank 0 has overwritten all it can before its send reads. */
static void boxes(int n) {
    int *shared = allocate(INTS, sizeof(int)), *input = allocate(INTS, sizeof(int)), *proper = allocate(INTS, sizeof(int));
    int peer = 1 - world_rank();
    MPI_Datatype cell;
    MPI_Type_contiguous(CELL, MPI_INT, &cell);
    for (int i = 0; i < INTS; i++) input[i] = 2 * i + peer;
    for (int round = 0; round < n; round++) {
        int lengths[3] = {1 + rand() % 3, 1 + rand() % 3, 1 + rand() % 2}, from, to;
        MPI_Datatype sent = some_cells(cell, lengths, &from), received = some_cells(cell, lengths, &to);
        memcpy(shared, input, INTS * sizeof(int));
        memcpy(proper, input, INTS * sizeof(int));
        MPI_Sendrecv(input + from, 1, sent, peer, 0, proper + to, 1, received, peer, 0, WORLD, MPI_STATUS_IGNORE);
        if (peer) MPI_Sendrecv(shared + from, 1, sent, peer, 0, shared + to, 1, received, peer, 0, WORLD, MPI_STATUS_IGNORE);
        else {
            MPI_Ssend(input + from, 1, sent, peer, 0, WORLD);
            MPI_Recv(shared + to, 1, received, peer, 0, WORLD, MPI_STATUS_IGNORE);
        }
        REQUIRE(memcmp(shared, proper, INTS * sizeof(int)) == 0);
    }
}

int main(int argc, char **argv) {
    static const struct test tests[] = {{"all", all}, {"boxes", boxes}};
    return run_named(tests, LENGTH(tests), argc, argv);
}
