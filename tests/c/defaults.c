/* Freed handles that callbacks are given, empty messages without a datatype, 16-bit floats, and the words of errors. */
#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

#include "require.h"

static MPI_Datatype triple;

static void add_triples(void *left, void *right, int *count, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    REQUIRE(*type == triple && bytes == 3 * sizeof(int));
    for (int i = 0; i < 3 * *count; i++) ((int *)right)[i] += ((int *)left)[i];
}

static void freed_datatype(int n) {
    int *in = allocate(3 * n, sizeof(int)), *out = allocate(3 * n, sizeof(int)), highest = 0;
    for (int i = 0; i < 3 * n; i++) in[i] = i;
    for (int round = 0; round < 50; round++) {
        MPI_Datatype type, other;
        MPI_Op op;
        MPI_Request request;
        MPI_Type_contiguous(3, MPI_INT, &type);
        MPI_Type_commit(&type);
        MPI_Op_create(add_triples, 1, &op);
        triple = type;
        MPI_Iallreduce(in, out, n, type, op, WORLD, &request);
        MPI_Type_free(&type);
        MPI_Op_free(&op);
        MPI_Type_contiguous(5, MPI_DOUBLE, &other);
        REQUIRE(other != triple);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Type_free(&other);
        for (int i = 0; i < 3 * n; i++) REQUIRE(out[i] == i * world_size());
        /* The handles are used again in the end. */
        if (round < 10 && MPI_Type_toint(triple) > highest) highest = MPI_Type_toint(triple);
        REQUIRE(MPI_Type_toint(triple) <= highest);
    }
}

static MPI_Comm failing;
static int handled;

static void check_comm(MPI_Comm *comm, int *code, ...) {
    char name[MPI_MAX_OBJECT_NAME];
    int length, size;
    MPI_Comm other;
    /* Freeing another communicator here must not free this one. */
    for (int i = 0; i < 8; i++) {
        MPI_Comm_dup(SELF, &other);
        REQUIRE(other != failing);
        MPI_Comm_free(&other);
    }
    MPI_Comm_get_name(*comm, name, &length);
    MPI_Comm_size(*comm, &size);
    REQUIRE(*comm == failing && !strcmp(name, "failing") && size == world_size() && *code == MPI_ERR_TRUNCATE);
    handled++;
}

/* A plain, a persistent and a matched receive each fail after their communicator was freed. */
static void freed_communicator(int n) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(check_comm, &handler);
    for (int round = 0; round < n; round++) {
        int two[2] = {0}, one, me = world_rank();
        MPI_Comm comm, other;
        MPI_Request request;
        MPI_Message message;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Comm_set_name(comm, "failing");
        MPI_Comm_set_errhandler(comm, handler);
        failing = comm;
        MPI_Send(two, 2, MPI_INT, me, 0, comm);
        if (round % 3 == 0) MPI_Irecv(&one, 1, MPI_INT, me, 0, comm, &request);
        if (round % 3 == 1) MPI_Recv_init(&one, 1, MPI_INT, me, 0, comm, &request);
        if (round % 3 == 2) MPI_Mprobe(me, 0, comm, &message, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
        MPI_Comm_dup(SELF, &other);
        if (round % 3 == 1) MPI_Start(&request);
        if (round % 3 == 2) MPI_Imrecv(&one, 1, MPI_INT, &message, &request);
        REQUIRE(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_ERR_TRUNCATE && handled == round + 1);
        if (round % 3 == 1) MPI_Request_free(&request);
        MPI_Comm_free(&other);
    }
}

/* The first N ranks pass no datatype, and the others pass one. */
static void no_datatype(int n) {
    MPI_Datatype type = world_rank() < n ? MPI_DATATYPE_NULL : MPI_INT;
    int size = world_size(), *zeros = allocate(size + 2, sizeof(int)), position = 0, bytes;
    MPI_Comm ring;
    MPI_Request request;
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
    MPI_Isend(NULL, 0, type, (world_rank() + 1) % size, 0, WORLD, &request);
    MPI_Recv(NULL, 0, type, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Bcast(NULL, 0, type, 0, WORLD);
    MPI_Gatherv(NULL, 0, type, NULL, zeros, zeros, type, 0, WORLD);
    MPI_Scatter(NULL, 0, type, NULL, 0, type, 0, WORLD);
    MPI_Alltoallv(NULL, zeros, zeros, type, NULL, zeros, zeros, type, WORLD);
    MPI_Neighbor_alltoall(NULL, 0, type, NULL, 0, type, ring);
    /* In a reduction all ranks must pass the same. */
    type = MPI_DATATYPE_NULL;
    MPI_Allreduce(NULL, NULL, 0, type, MPI_SUM, WORLD);
    MPI_Reduce(NULL, NULL, 0, type, MPI_MAX, 0, WORLD);
    MPI_Scan(NULL, NULL, 0, type, MPI_BOR, WORLD);
    MPI_Reduce_scatter(NULL, NULL, zeros, type, MPI_SUM, WORLD);
    MPI_Reduce_local(NULL, NULL, 0, type, MPI_SUM);
    MPI_Pack(NULL, 0, type, NULL, 0, &position, WORLD);
    MPI_Pack_size(0, type, WORLD, &bytes);
    REQUIRE(position == 0 && bytes == 0);

    MPI_Comm_set_errhandler(SELF, MPI_ERRORS_RETURN);
    REQUIRE(MPI_Gatherv(&bytes, 1, MPI_INT, zeros, (int[]){1}, zeros, MPI_DATATYPE_NULL, 0, SELF) == MPI_ERR_TYPE);
}

/* On two ranks, with `n` pairs of 1.5 and 2. */
static void float16(int n) {
    const struct {
        MPI_Datatype type;
        MPI_Op op;
        uint16_t in[2], out[2];
    } cases[] = {
        {MPI_REAL2, MPI_SUM, {0x3e00, 0x4000}, {0x4200, 0x4400}},
        {MPIX_C_FLOAT16, MPI_PROD, {0x3e00, 0x4000}, {0x4080, 0x4400}},
        {MPIX_C_FLOAT16, MPI_MAX, {0x3e00, 0x4000}, {0x3e00, 0x4000}},
        {MPIX_BFLOAT16, MPI_SUM, {0x3fc0, 0x4000}, {0x4040, 0x4080}},
        {MPI_COMPLEX4, MPI_PROD, {0x3e00, 0x4000}, {0xbf00, 0x4600}},
    };
    uint16_t *data = allocate(2 * n, sizeof *data);
    for (int c = 0; c < LENGTH(cases); c++) {
        for (int i = 0; i < 2 * n; i++) data[i] = cases[c].in[i % 2];
        MPI_Allreduce(MPI_IN_PLACE, data, cases[c].type == MPI_COMPLEX4 ? n : 2 * n, cases[c].type, cases[c].op, WORLD);
        for (int i = 0; i < 2 * n; i++) REQUIRE(data[i] == cases[c].out[i % 2]);
    }
}

static void says(int code, const char *words) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(code, text, &length);
    puts(text);
    REQUIRE(strstr(text, words) && !strstr(text, "0x"));
}

static void names(int n) {
    double in[2] = {0}, out[2];
    MPI_Datatype type, stale;
    MPI_Op op = MPI_SUM;
    MPI_Comm_set_errhandler(SELF, MPI_ERRORS_RETURN);
    says(MPI_Allreduce(in, out, n, MPI_DOUBLE, MPI_BAND, SELF), "cannot apply MPI_BAND to MPI_DOUBLE");
    says(MPI_Allreduce(in, out, n, MPIX_BFLOAT16, MPI_OP_NULL, SELF), "MPI_OP_NULL to MPIX_BFLOAT16");
    says(MPI_Allreduce(in, out, n, MPI_DATATYPE_NULL, MPI_SUM, SELF), "MPI_SUM to MPI_DATATYPE_NULL");
    says(MPI_Op_free(&op), "MPI_SUM cannot be freed");
    MPI_Type_contiguous(2, MPI_DOUBLE, &type);
    says(MPI_Send(in, n, type, 0, 0, SELF), "a derived datatype (Contiguous) is not committed");
    MPI_Type_commit(&type);
    MPI_Type_set_name(type, "point");
    says(MPI_Reduce_local(in, out, n, type, MPI_MAX), "MPI_MAX to the datatype \"point\"");
    stale = type;
    MPI_Type_free(&type);
    says(MPI_Send(in, n, stale, 0, 0, SELF), "a freed or invalid datatype");
}

static void *read_for_ever(void *stream) {
    char line[80];
    return fgets(line, sizeof line, stream);
}

static void *hold_for_ever(void *stream) {
    flockfile(stream);
    for (;;) pause();
    return NULL;
}

static void block_in(void *(*body)(void *), FILE *stream) {
    pthread_t thread;
    pthread_create(&thread, NULL, body, stream);
    while (ftrylockfile(stream) == 0) {
        funlockfile(stream);
        usleep(1000);
    }
}

/* Rank 0 aborts with output in three buffers, while other threads hold one of those and a stream that they read. */
static void abort_with_reader(int status) {
    if (world_rank() == 0) {
        int ends[2];
        FILE *idle = fopen("idle", "w"), *held = fopen("held", "w");
        REQUIRE(idle && held && pipe(ends) == 0);
        printf("stdout");
        fputs(" idle", idle);
        fputs(" held", held);
        block_in(read_for_ever, fdopen(ends[0], "r"));
        block_in(hold_for_ever, held);
        MPI_Abort(WORLD, status);
    }
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
    static const struct test tests[] = {
        {"freed_datatype", freed_datatype},
        {"freed_communicator", freed_communicator},
        {"no_datatype", no_datatype},
        {"float16", float16},
        {"names", names},
        {"abort_with_reader", abort_with_reader},
    };
    return run_named(tests, LENGTH(tests), argc, argv);
}
