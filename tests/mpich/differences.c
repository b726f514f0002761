/* What only MPICH's interface has, and what a translation could get wrong. It runs on two ranks. */
#include <malloc.h>

#include "../c/check.h"

/* MPICH's header turns these names into errors, but old binaries call them. */
int removed_struct(int, int *, MPI_Aint *, MPI_Datatype *, MPI_Datatype *) __asm__("MPI_Type_struct");
int removed_hvector(int, int, MPI_Aint, MPI_Datatype, MPI_Datatype *) __asm__("MPI_Type_hvector");
int removed_extent(MPI_Datatype, MPI_Aint *) __asm__("MPI_Type_extent");
int removed_lb(MPI_Datatype, MPI_Aint *) __asm__("MPI_Type_lb");
int removed_ub(MPI_Datatype, MPI_Aint *) __asm__("MPI_Type_ub");
int removed_address(void *, MPI_Aint *) __asm__("MPI_Address");
int removed_errhandler_set(MPI_Comm, MPI_Errhandler) __asm__("MPI_Errhandler_set");

static void removed(void) {
    MPI_Datatype type;
    MPI_Aint number;
    removed_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){-8, 0, 24}, (MPI_Datatype[]){0x4c000010, MPI_INT, 0x4c000011}, &type);
    removed_lb(type, &number);
    EXPECT(number, -8);
    removed_ub(type, &number);
    EXPECT(number, 24);
    MPI_Type_free(&type);
    removed_hvector(2, 1, 12, MPI_INT, &type);
    removed_extent(type, &number);
    EXPECT(number, 16);
    MPI_Type_free(&type);
    removed_address(&number, &number);
    EXPECT(number == (MPI_Aint)&number, 1);
    removed_errhandler_set(WORLD, MPI_ERRORS_RETURN);
}

/* Each of these numbers is a constant in the standard ABI. */
static void plain_numbers(void) {
    FAILS(MPI_Bcast(&rank, 1, MPI_INT, -4, WORLD), MPI_ERR_ROOT);
    FAILS(MPI_Recv(&rank, 1, MPI_INT, MPI_PROC_NULL, -2, WORLD, MPI_STATUS_IGNORE), MPI_ERR_TAG);
    MPI_Datatype type, old;
    int bytes, integers[8];
    MPI_Type_create_darray(2, 0, 1, (int[]){38}, (int[]){MPI_DISTRIBUTE_CYCLIC}, (int[]){19}, (int[]){2}, MPI_ORDER_C, MPI_INT, &type);
    int all[38], packed[19], position = 0;
    for (int i = 0; i < 38; i++) all[i] = i;
    MPI_Type_commit(&type);
    MPI_Type_size(type, &bytes);
    MPI_Pack(all, 1, type, packed, bytes, &position, WORLD);
    EXPECT(packed[18], 18);
    MPI_Type_get_contents(type, 8, 0, 1, integers, NULL, &old);
    EXPECT(integers[4], MPI_DISTRIBUTE_CYCLIC);
    EXPECT(integers[5], 19);
    EXPECT(integers[7], MPI_ORDER_C);
    EXPECT(old, MPI_INT);
    MPI_Type_free(&type);
}

static void status_fields(void) {
    MPI_Status status = {.MPI_SOURCE = 5, .MPI_TAG = 6, .MPI_ERROR = 13};
    MPI_Count count;
    MPI_Status_set_cancelled(&status, 1);
    MPI_Status_set_elements_x(&status, MPI_CHAR, 5LL << 32 | 7);
    EXPECT(status.count_lo, 7);
    EXPECT(status.count_hi_and_cancelled, 5 << 1 | 1);
    MPI_Get_elements_x(&status, MPI_CHAR, &count);
    EXPECT(count, 5LL << 32 | 7);
    EXPECT(status.MPI_SOURCE * 10 + status.MPI_TAG, 56);
    MPI_Sendrecv(&rank, 1, MPI_INT, next, 4, &count, 2, MPI_INT, previous, MPI_ANY_TAG, WORLD, &status);
    EXPECT(status.count_lo * 10 + status.MPI_TAG, 44);
    EXPECT(status.MPI_ERROR, 13);
}

static int query(void *state, MPI_Status *status) { return (void)state, (void)status, 0; }
static int release(void *state) { return (void)state, 0; }
static int cancel(void *state, int is_complete) { return (void)state, (void)is_complete, 0; }
static void ignore(void *in, void *inout, int *count, MPI_Datatype *type) { (void)in, (void)inout, (void)count, (void)type; }

/* Makes and frees each object for which the translation keeps something. */
static void churn(int rounds) {
    for (int round = 0; round < rounds; round++) {
        int key;
        MPI_Op op;
        MPI_Request request;
        MPI_Datatype type, copy;
        MPI_Type_create_keyval(MPI_TYPE_DUP_FN, MPI_TYPE_NULL_DELETE_FN, &key, NULL);
        MPI_Type_dup(MPI_INT, &type);
        MPI_Type_set_attr(type, key, &rank);
        MPI_Type_free_keyval(&key);
        MPI_Type_dup(type, &copy);
        MPI_Type_free(&type);
        MPI_Type_free(&copy);
        MPI_Op_create(ignore, 1, &op);
        MPI_Op_free(&op);
        MPI_Grequest_start(query, release, cancel, NULL, &request);
        MPI_Grequest_complete(request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

int main(void) {
    MPI_Init(NULL, NULL);
    begin();
    removed();
    plain_numbers();
    status_fields();
    churn(100);
    size_t before = mallinfo2().uordblks;
    churn(10000);
    EXPECT(mallinfo2().uordblks < before + 10000, 1);
    /* Or the other rank's log might arrive during the count. */
    MPI_Barrier(WORLD);
    return end();
}
