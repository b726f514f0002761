/* A persistent collective reads its buffers at each start, and outlives the handles and the arrays that it was made from. */
#include "check.h"

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < 2 * *count; i++) ((int *)inout)[i] += ((int *)in)[i];
}

static void without_its_arrays(void) {
    int counts[size], offsets[size], all[size], gathered[size], part;
    MPI_Request requests[3];
    MPI_Status statuses[3];
    for (int i = 0; i < size; i++) counts[i] = 1, offsets[i] = size - 1 - i;
    MPI_Allgatherv_init(&rank, 1, MPI_INT, all, counts, offsets, MPI_INT, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Gatherv_init(&rank, 1, MPI_INT, gathered, rank ? NULL : counts, rank ? NULL : offsets, MPI_INT, 0, WORLD,
                     MPI_INFO_NULL, &requests[1]);
    MPI_Reduce_scatter_init(all, &part, counts, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[2]);
    for (int i = 0; i < size; i++) counts[i] = offsets[i] = -1;
    MPI_Startall(2, requests);
    MPI_Waitall(2, requests, statuses);
    MPI_Start(&requests[2]);
    MPI_Wait(&requests[2], statuses);
    EXPECT(rank ? all[0] : gathered[0], size - 1);
    EXPECT(part, size * (size - 1 - rank));
    for (int i = 0; i < 3; i++) MPI_Request_free(&requests[i]);
}

static void with_a_misplaced_in_place(void) {
    int one = 1, zero = 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    int code = MPI_Allgatherv_init(&rank, 1, MPI_INT, MPI_IN_PLACE, &one, &zero, MPI_INT, MPI_COMM_SELF, MPI_INFO_NULL, &request);
    EXPECT(code || MPI_Start(&request), 1);
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
}

int main(void) {
    MPI_Init(NULL, NULL);
    begin();
    int in[2], sums[2], word[2];
    MPI_Datatype pair;
    MPI_Op op;
    MPI_Request requests[2];
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    MPI_Op_create(add, 1, &op);
    MPI_Allreduce_init(in, sums, 1, pair, op, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Bcast_init(word, 1, pair, 1, WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Type_free(&pair);
    MPI_Op_free(&op);
    for (int round = 0; round < 4; round++) {
        MPI_Status statuses[2];
        in[0] = in[1] = round;
        word[0] = word[1] = rank + round;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, statuses);
        EXPECT(sums[1], round * size);
        EXPECT(word[1], 1 + round);
        EXPECT(requests[0] != MPI_REQUEST_NULL, 1);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
    without_its_arrays();
    with_a_misplaced_in_place();
    return end();
}
