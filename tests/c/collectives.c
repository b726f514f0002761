/* Collectives: with two buffers and in place, on dense and on spaced-out types. */
#include <complex.h>

#include "check.h"

enum { ROOM = 8 * MAX_RANKS };

static int sum_below(int n) { return n * (n - 1) / 2; }

/* Ints that lie `step` apart. Rank i's part of a varying call is one of them, stored in reverse order. */
static void moving(MPI_Datatype type, int step, int in_place) {
    int all[ROOM], out[ROOM], ones[MAX_RANKS], reverse[MAX_RANKS], mine = 10 + rank, root = 1, last = step * (size - 1);
    for (int i = 0; i < size; i++) ones[i] = 1, reverse[i] = size - 1 - i;
    void *own = in_place ? MPI_IN_PLACE : &mine, *own_at_root = rank == root ? own : &mine;
#define FILL(array, value) for (int i = 0; i < ROOM; i++) array[i] = value
    FILL(all, mine);
    MPI_Gather(own_at_root, 1, MPI_INT, all, 1, type, root, WORLD);
    EXPECT(all[last], rank == root ? 9 + size : mine);
    FILL(all, mine);
    MPI_Gatherv(own_at_root, 1, MPI_INT, all, ones, reverse, type, root, WORLD);
    EXPECT(all[last], rank == root ? 10 : mine);
    FILL(all, mine);
    MPI_Allgather(own, 1, MPI_INT, all, 1, type, WORLD);
    EXPECT(all[last] + all[1], 9 + size + (step == 1 ? 11 : mine));
    FILL(all, mine);
    MPI_Allgatherv(own, 1, MPI_INT, all, ones, reverse, type, WORLD);
    EXPECT(all[0], 9 + size);
    FILL(all, i);
    MPI_Scatter(all, 1, type, own_at_root, 1, MPI_INT, root, WORLD);
    EXPECT(mine, own_at_root == &mine ? step * rank : 10 + rank);
    MPI_Scatterv(all, ones, reverse, type, own_at_root, 1, MPI_INT, root, WORLD);
    EXPECT(mine, own_at_root == &mine ? last - step * rank : 10 + rank);
    static const int read_only[ROOM] = {7};
    MPI_Scatter(read_only, 1, type, own_at_root, 1, MPI_INT, root, WORLD);
    EXPECT(mine, own_at_root == &mine ? 7 * (rank == 0) : 10 + rank);
    FILL(all, out[i] = 1000 * rank + i);
    MPI_Alltoall(in_place ? MPI_IN_PLACE : all, 1, type, out, 1, type, WORLD);
    EXPECT(out[last], 1000 * (size - 1) + step * rank);
    FILL(out, all[i]);
    MPI_Alltoallv(in_place ? MPI_IN_PLACE : all, ones, reverse, type, out, ones, reverse, type, WORLD);
    EXPECT(out[last], last - step * rank);
    /* The two sides may describe the same ints differently. */
    FILL(all, 1000 * rank + i);
    MPI_Bcast(all, 3, rank == root ? type : MPI_INT, root, WORLD);
    EXPECT(all[2], rank == root ? 1002 : 1000 + 2 * step);
    MPI_Bcast(NULL, 0, rank == root ? MPI_FLOAT : MPI_INT, root, WORLD);
}

/* Keeps the left operand, so it does not commute. */
static void first(void *in, void *inout, int *count, MPI_Datatype *type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(*type, &lower, &extent);
    for (int i = 0; i < *count; i++) memcpy((char *)inout + i * extent, (char *)in + i * extent, sizeof(int));
}

static void reducing(int in_place) {
    int in[ROOM], out[ROOM], counts[MAX_RANKS] = {0, 2, 1};
    void *own = in_place ? MPI_IN_PLACE : in;
#define RESET FILL(in, out[i] = rank + i)
    RESET;
    MPI_Reduce(rank == 2 ? own : in, out, 2, MPI_INT, MPI_SUM, 2, WORLD);
    EXPECT(out[1], rank == 2 ? sum_below(size + 1) : rank + 1);
    RESET;
    MPI_Scan(own, out, 2, MPI_INT, MPI_SUM, WORLD);
    EXPECT(out[0], sum_below(rank + 1));
    RESET;
    MPI_Exscan(own, out, 2, MPI_INT, MPI_SUM, WORLD);
    EXPECT(rank ? out[0] : 0, sum_below(rank));
    RESET;
    MPI_Reduce_scatter_block(own, out, 2, MPI_INT, MPI_MAX, WORLD);
    EXPECT(out[1], size + 2 * rank);
    RESET;
    MPI_Reduce_scatter(own, out, counts, MPI_INT, MPI_MIN, WORLD);
    EXPECT(counts[rank] ? out[0] : 0, rank == 2 ? 2 : 0);
}

#define REDUCES(T, type, op, value, expected) do { \
        T result = value; \
        MPI_Allreduce(MPI_IN_PLACE, &result, 1, type, op, WORLD); \
        expect(#op " of " #T, result == (expected), 1, __LINE__); \
    } while (0)
#define LOCATES(T, type) do { \
        struct { T value; int index; } pairs[2] = {{rank / 2, rank}, {rank % 2, -rank}}, least[2], most[2]; \
        MPI_Allreduce(pairs, least, 2, type, MPI_MINLOC, WORLD); \
        MPI_Allreduce(pairs, most, 2, type, MPI_MAXLOC, WORLD); \
        expect(#type, least[0].index == 0 && most[1].value == 1 && most[1].index == 1 - size / 2 * 2, 1, __LINE__); \
    } while (0)

static void operations(MPI_Datatype spaced) {
    REDUCES(short, MPI_SHORT, MPI_MIN, -rank, 1 - size);
    REDUCES(unsigned, MPI_UNSIGNED, MPI_MAX, -rank, (unsigned)-1);
    REDUCES(long, MPI_LONG, MPI_PROD, 2, 1L << size);
    REDUCES(uint16_t, MPI_UINT16_T, MPI_BOR, 1 << rank, (1 << size) - 1);
    REDUCES(unsigned char, MPI_BYTE, MPI_BAND, 8 | rank % 8, 8);
    REDUCES(int, MPI_INT, MPI_BXOR, 3, size % 2 * 3);
    REDUCES(int, MPI_INT, MPI_LAND, rank + 1, 1);
    REDUCES(_Bool, MPI_C_BOOL, MPI_LOR, rank == 1, 1);
    REDUCES(int8_t, MPI_INT8_T, MPI_LXOR, rank < 3 ? rank + 1 : 0, 1);
    REDUCES(float, MPI_FLOAT, MPI_SUM, 0.5f, size * 0.5f);
    REDUCES(long double, MPI_LONG_DOUBLE, MPI_MAX, rank, size - 1);
    REDUCES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_PROD, rank < 2 ? I : 1, -1);
    LOCATES(double, MPI_DOUBLE_INT);
    LOCATES(short, MPI_SHORT_INT);
    LOCATES(int, MPI_2INT);
    LOCATES(long double, MPI_LONG_DOUBLE_INT);

    int in[4] = {rank + 5, -1, rank + 7, -1}, out[4] = {0}, shared = rank;
    MPI_Op op;
    MPI_Request requests[3];
    MPI_Op_create(first, 0, &op);
    MPI_Iallreduce(in, out, 2, spaced, op, WORLD, &requests[0]);
    MPI_Ibcast(&shared, 1, MPI_INT, 3, WORLD, &requests[1]);
    MPI_Ibarrier(WORLD, &requests[2]);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    EXPECT(out[0] == 5 && out[1] == 0 && out[2] == 7 && shared == 3, 1);
    MPI_Reduce_local(in, out, 1, MPI_INT, op);
    MPI_Reduce_local(in, out, 1, MPI_INT, MPI_SUM);
    EXPECT(out[0], 2 * (rank + 5));
    MPI_Op_free(&op);
    EXPECT(op == MPI_OP_NULL, 1);
}

int main(void) {
    MPI_Datatype spaced;
    MPI_Init(NULL, NULL);
    begin();
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    for (int in_place = 0; in_place < 2; in_place++) {
        moving(MPI_INT, 1, in_place);
        moving(spaced, 2, in_place);
        reducing(in_place);
    }
    operations(spaced);
    MPI_Type_free(&spaced);
    return end();
}
