/* Intercommunicators: between the ranks below 2 and the others, so the groups' sizes may differ. */
#include "check.h"

static MPI_Comm local, inter;
static int is_low, own, own_size, remote_size, remote_first;
static int in[MAX_RANKS], out[MAX_RANKS], ones[MAX_RANKS], places[MAX_RANKS];

static void reset(void) {
    for (int i = 0; i < MAX_RANKS; i++) {
        in[i] = 100 * rank + i;
        out[i] = -1;
        ones[i] = 1;
        places[i] = i;
    }
}

static void queries(void) {
    int number, first = 0;
    MPI_Group remote, world;
    MPI_Comm_test_inter(inter, &number);
    EXPECT(number, 1);
    MPI_Comm_rank(inter, &number);
    EXPECT(number, own);
    MPI_Comm_remote_size(inter, &number);
    EXPECT(number, remote_size);
    MPI_Comm_remote_group(inter, &remote);
    MPI_Comm_group(WORLD, &world);
    MPI_Group_translate_ranks(remote, 1, &first, world, &number);
    EXPECT(number, remote_first);
    MPI_Group_free(&remote);
    MPI_Group_free(&world);
}

static void messages(MPI_Comm comm) {
    MPI_Status status;
    int got = -1;
    if (own >= 2) return;
    MPI_Sendrecv(&rank, 1, MPI_INT, 1 - own, 3, &got, 1, MPI_INT, MPI_ANY_SOURCE, 3, comm, &status);
    EXPECT(got, remote_first + 1 - own);
    EXPECT(status.MPI_SOURCE, 1 - own);
}

/* The root is rank 1 of the low group. */
static void rooted(void) {
    int root = !is_low ? 1 : own == 1 ? MPI_ROOT : MPI_PROC_NULL, last = remote_size - 1;
    reset();
    EITHER(MPI_Bcast, MPI_Ibcast, in, 1, MPI_INT, root, inter);
    EXPECT(in[0], is_low ? 100 * rank : 100);
    reset();
    EITHER(MPI_Gatherv, MPI_Igatherv, in, 1, MPI_INT, out, ones, places, MPI_INT, root, inter);
    EXPECT(out[last], rank == 1 ? 100 * (size - 1) : -1);
    reset();
    EITHER(MPI_Scatter, MPI_Iscatter, in, 1, MPI_INT, out, 1, MPI_INT, root, inter);
    EXPECT(out[0], is_low ? -1 : 100 + own);
    reset();
    EITHER(MPI_Reduce, MPI_Ireduce, in, out, 1, MPI_INT, MPI_MIN, root, inter);
    EXPECT(out[0], rank == 1 ? 200 : -1);
}

static void unrooted(void) {
    int last = remote_size - 1, last_value = 100 * (remote_first + last);
    EITHER(MPI_Barrier, MPI_Ibarrier, inter);
    reset();
    EITHER(MPI_Allgather, MPI_Iallgather, in, 1, MPI_INT, out, 1, MPI_INT, inter);
    EXPECT(out[last], last_value);
    reset();
    EITHER(MPI_Alltoall, MPI_Ialltoall, in, 1, MPI_INT, out, 1, MPI_INT, inter);
    EXPECT(out[last], last_value + own);
    reset();
    EITHER(MPI_Allreduce, MPI_Iallreduce, in, out, 2, MPI_INT, MPI_MAX, inter);
    EXPECT(out[1], last_value + 1);

    /* Both groups' vectors have 2 * (size - 2) elements. */
    int whole[2 * MAX_RANKS];
    for (int i = 0; i < 2 * MAX_RANKS; i++) whole[i] = 100 * rank + i;
    EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, whole, out, remote_size, MPI_INT, MPI_MAX, inter);
    EXPECT(out[1], last_value + own * remote_size + 1);
}

static void children(void) {
    MPI_Comm child;
    int number;
    MPI_Comm_dup(inter, &child);
    MPI_Comm_compare(inter, child, &number);
    EXPECT(number == MPI_CONGRUENT, 1);
    messages(child);
    MPI_Comm_free(&child);

    MPI_Comm_split(inter, own < 2 ? own : MPI_UNDEFINED, 0, &child);
    EXPECT(child == MPI_COMM_NULL, own >= 2);
    if (own < 2) {
        MPI_Allreduce(&rank, &number, 1, MPI_INT, MPI_SUM, child);
        EXPECT(number, remote_first + own);
        MPI_Comm_free(&child);
    }

    MPI_Intercomm_merge(inter, is_low, &child);
    MPI_Comm_rank(child, &number);
    EXPECT(number, is_low ? remote_size + own : own);
    MPI_Allreduce(&rank, &number, 1, MPI_INT, MPI_MAX, child);
    EXPECT(number, size - 1);
    MPI_Comm_free(&child);
}

int main(void) {
    MPI_Init(NULL, NULL);
    begin();
    is_low = rank < 2;
    own = is_low ? rank : rank - 2;
    own_size = is_low ? 2 : size - 2;
    remote_size = size - own_size;
    remote_first = is_low ? 2 : 0;
    MPI_Comm_split(WORLD, is_low, rank, &local);
    MPI_Intercomm_create(local, 0, WORLD, remote_first, 7, &inter);
    queries();
    messages(inter);
    rooted();
    unrooted();
    children();
    MPI_Comm_free(&inter);
    MPI_Comm_free(&local);
    return end();
}
