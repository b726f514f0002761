/* Every collective, with gaps in its datatypes and without. It is built in all six forms. */
#include "check.h"

enum { ROOM = 8 * MAX_RANKS, UNTOUCHED = -1 };

/* One int, which takes `step` ints of a buffer. */
static MPI_Datatype type;
static int step, in[ROOM], out[ROOM];
static count_t counts[MAX_RANKS];
static disp_t offsets[MAX_RANKS];
#define AT(buffer, index) buffer[(index) * step]

static void reset(void) {
    for (int i = 0; i < ROOM; i++) {
        in[i] = 100 * rank + i / step;
        out[i] = UNTOUCHED;
    }
}

static void rooted(void) {
    int is_root = rank == 1;
    reset();
    EITHER(MPI_Bcast, MPI_Ibcast, in, 2, type, 1, WORLD);
    EXPECT(AT(in, 1), 101);
    reset();
    EITHER(MPI_Gather, MPI_Igather, in, 2, type, out, 2, type, 1, WORLD);
    EXPECT(AT(out, 5), is_root ? 201 : UNTOUCHED);
    reset();
    EITHER(MPI_Scatter, MPI_Iscatter, in, 2, type, out, 2, type, 1, WORLD);
    EXPECT(AT(out, 1), 101 + 2 * rank);
    reset();
    EITHER(MPI_Scatterv, MPI_Iscatterv, in, counts, offsets, type, out, counts[rank], type, 1, WORLD);
    EXPECT(AT(out, 0), counts[rank] ? 100 + offsets[rank] : UNTOUCHED);
    /* No rank sends more than one, so rank 2 leaves spare room. */
    reset();
    EITHER(MPI_Gatherv, MPI_Igatherv, in, counts[rank] > 0, type, out, counts, offsets, type, 1, WORLD);
    EXPECT(AT(out, offsets[2]), is_root ? 200 : UNTOUCHED);
    EXPECT(AT(out, offsets[2] + 1), UNTOUCHED);
}

static void unrooted(void) {
    count_t ones[MAX_RANKS];
    disp_t bytes[MAX_RANKS];
    MPI_Datatype types[MAX_RANKS];
    for (int i = 0; i < size; i++) {
        ones[i] = 1;
        bytes[i] = offsets[i] * step * (disp_t)sizeof(int);
        types[i] = (i + rank) % 2 ? MPI_INT : type;
    }
    EITHER(MPI_Barrier, MPI_Ibarrier, WORLD);
    reset();
    EITHER(MPI_Allgather, MPI_Iallgather, in, 2, type, out, 2, type, WORLD);
    EXPECT(AT(out, 7), 301);
    reset();
    EITHER(MPI_Allgatherv, MPI_Iallgatherv, in, counts[rank], type, out, counts, offsets, type, WORLD);
    EXPECT(AT(out, offsets[2] + 1), 201);
    reset();
    EITHER(MPI_Alltoall, MPI_Ialltoall, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, 1, type, WORLD);
    EXPECT(AT(in, 3), 300 + rank);
    reset();
    EITHER(MPI_Alltoallv, MPI_Ialltoallv, in, ones, offsets, type, out, ones, offsets, type, WORLD);
    EXPECT(AT(out, offsets[3]), 300 + offsets[rank]);
    reset();
    EITHER(MPI_Alltoallw, MPI_Ialltoallw, in, ones, bytes, types, out, ones, bytes, types, WORLD);
    EXPECT(AT(out, offsets[3]), 300 + offsets[rank]);
    EITHER(MPI_Alltoallw, MPI_Ialltoallw, MPI_IN_PLACE, NULL, NULL, NULL, out, ones, bytes, types, WORLD);
    EXPECT(AT(out, offsets[3]), 100 * rank + offsets[3]);

    /* Pairs of ranks that exchange nothing may have different types. */
    for (int i = 0; i < size; i++) ones[i] = i / 2 == rank / 2;
    MPI_Datatype of_pair = rank / 2 % 2 ? MPI_FLOAT : MPI_INT;
    reset();
    EITHER(MPI_Alltoallv, MPI_Ialltoallv, in, ones, offsets, of_pair, out, ones, offsets, of_pair, WORLD);
    EXPECT(out[offsets[rank & ~1]], 100 * (rank & ~1) + offsets[rank] / step);
}

static void add(void *left, void *right, count_t *count, MPI_Datatype *unused) {
    (void)unused;
    for (int i = 0; i < *count; i++) AT(((int *)right), i) += AT(((int *)left), i);
}

static void reductions(MPI_Op sum) {
    int all = 50 * size * (size - 1), lower = 50 * rank * (rank - 1), first = 0;
    for (int i = 0; i < rank; i++) first += counts[i];
    reset();
    EITHER(MPI_Reduce, MPI_Ireduce, in, out, 2, type, sum, 1, WORLD);
    EXPECT(AT(out, 1), rank == 1 ? all + size : UNTOUCHED);
    EITHER(MPI_Allreduce, MPI_Iallreduce, in, out, 2, type, sum, WORLD);
    EXPECT(AT(out, 1), all + size);
    EITHER(MPI_Scan, MPI_Iscan, in, out, 2, type, sum, WORLD);
    EXPECT(out[0], lower + 100 * rank);
    EITHER(MPI_Exscan, MPI_Iexscan, in, out, 2, type, sum, WORLD);
    if (rank > 0) EXPECT(out[0], lower);
    EITHER(MPI_Reduce_scatter, MPI_Ireduce_scatter, in, out, counts, type, sum, WORLD);
    if (counts[rank]) EXPECT(out[0], all + size * first);
    EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, MPI_IN_PLACE, in, 2, type, sum, WORLD);
    EXPECT(AT(in, 1), all + size * (2 * rank + 1));
    reset();
    MPI_Reduce_local(in, out, 2, type, sum);
    EXPECT(AT(out, 1), 100 * rank);
}

/* A ring, whose second dimension has no neighbours. */
static void neighbours(void) {
    int dims[2] = {size, 1}, periods[2] = {1, 0};
    count_t ones[4] = {1, 1, 1, 1};
    disp_t reversed[4] = {3, 2, 1, 0};
    MPI_Aint bytes[4];
    MPI_Datatype types[4] = {type, MPI_INT, type, MPI_INT};
    MPI_Comm ring;
    MPI_Request any;
    for (int i = 0; i < 4; i++) bytes[i] = i * step * (MPI_Aint)sizeof(int);
    MPI_Cart_create(WORLD, 2, dims, periods, 0, &ring);
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, ring, &any);
    reset();
    EITHER(MPI_Neighbor_allgather, MPI_Ineighbor_allgather, in, 2, type, out, 2, type, ring);
    EXPECT(AT(out, 1) == 100 * previous + 1 && AT(out, 2) == 100 * next && AT(out, 4) == UNTOUCHED, 1);
    reset();
    EITHER(MPI_Neighbor_allgatherv, MPI_Ineighbor_allgatherv, in, 1, type, out, ones, reversed, type, ring);
    EXPECT(AT(out, 3), 100 * previous);
    EITHER(MPI_Neighbor_alltoall, MPI_Ineighbor_alltoall, in, 1, type, out, 1, type, ring);
    EXPECT(AT(out, 0), 100 * previous + 1);
    EITHER(MPI_Neighbor_alltoallv, MPI_Ineighbor_alltoallv, in, ones, reversed, type, out, ones, reversed, type, ring);
    EXPECT(AT(out, 2), 100 * next + 3);
    EITHER(MPI_Neighbor_alltoallw, MPI_Ineighbor_alltoallw, in, ones, bytes, types, out, ones, bytes, types, ring);
    EXPECT(AT(out, 1), 100 * next);
    MPI_Send(NULL, 0, MPI_INT, rank, 0, ring);
    MPI_Wait(&any, MPI_STATUS_IGNORE);
    MPI_Comm_free(&ring);
}

int main(void) {
    MPI_Op op;
    int commutes;
    MPI_Init(NULL, NULL);
    begin();
    for (int i = 0; i < size; i++) {
        counts[i] = i % 3;
        offsets[i] = 3 * (size - 1 - i);
    }
    MPI_Op_create(add, 1, &op);
    MPI_Op_commutative(op, &commutes);
    EXPECT(commutes, 1);
    for (step = 1; step <= 2; step++) {
        type = MPI_INT;
        if (step == 2) {
            MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &type);
            MPI_Type_commit(&type);
        }
        rooted();
        unrooted();
        reductions(step == 1 ? MPI_SUM : op);
        neighbours();
    }
    return end();
}
