/* Derived datatypes in messages and collectives. Every test checks the gaps as well as the data. */
#include "require.h"

enum { GAP = -1, GROUP = 6, SPREAD = 3 };
enum shape { DENSE, EVERY_THIRD, TRIPLES, SHUFFLED, BACKWARDS, SHAPES };

/* Room for some ints in one of the shapes, none of which takes more than SPREAD ints for each. */
struct array {
    enum shape shape;
    int ints;
    int *memory;
    /* The three arguments that describe it to MPI. */
    void *start;
    int count;
    MPI_Datatype type;
};

/* Where the int with this index in the message lies in memory. */
static int place(const struct array *array, int index) {
    static const int shuffled[GROUP] = {7, 8, 0, 3, 4, 5};
    switch (array->shape) {
    case EVERY_THIRD: return 3 * index;
    case TRIPLES: return index / 3 * 5 + index % 3;
    case SHUFFLED: return index / GROUP * 9 + shuffled[index % GROUP];
    case BACKWARDS: return 2 * (array->ints - 1 - index);
    default: return index;
    }
}

/* An array of gaps, with room for a multiple of GROUP ints. */
static struct array make(enum shape shape, int ints) {
    static const int lengths[] = {2, 1, 3}, offsets[] = {7, 0, 3};
    int *memory = allocate(SPREAD * ints, sizeof *memory);
    struct array array = {shape, ints, memory, memory, 1, MPI_DATATYPE_NULL};
    for (int i = 0; i < SPREAD * ints; i++) memory[i] = GAP;
    switch (shape) {
    case EVERY_THIRD:
        MPI_Type_create_resized(MPI_INT, 0, 3 * sizeof(int), &array.type);
        array.count = ints;
        break;
    case TRIPLES:
        MPI_Type_vector(ints / 3, 3, 5, MPI_INT, &array.type);
        break;
    case SHUFFLED:
        MPI_Type_indexed(3, lengths, offsets, MPI_INT, &array.type);
        array.count = ints / GROUP;
        break;
    case BACKWARDS:
        MPI_Type_vector(ints, 1, -2, MPI_INT, &array.type);
        array.start = &memory[place(&array, 0)];
        break;
    default:
        MPI_Type_contiguous(ints, MPI_INT, &array.type);
    }
    MPI_Type_commit(&array.type);
    return array;
}

/* The same, holding the numbers from `first` on. */
static struct array make_filled(enum shape shape, int ints, int first) {
    struct array array = make(shape, ints);
    for (int i = 0; i < ints; i++) array.memory[place(&array, i)] = first + i;
    return array;
}

/* Requires that the first `ints` count up from `first` and that nothing else was written. Frees the array. */
static void check(struct array *array, int ints, int first) {
    for (int i = 0; i < ints; i++) {
        REQUIRE(array->memory[place(array, i)] == first + i);
        array->memory[place(array, i)] = GAP;
    }
    for (int i = 0; i < SPREAD * array->ints; i++) REQUIRE(array->memory[i] == GAP);
    free(array->memory);
    if (array->type != MPI_DATATYPE_NULL) MPI_Type_free(&array->type);
}

static int next(void) { return (world_rank() + 1) % world_size(); }
static int previous(void) { return (world_rank() + world_size() - 1) % world_size(); }

enum order { RECEIVE_FIRST, MESSAGE_FIRST, SENDRECV, ORDERS };

/* Passes `sent` ints round the ring, into room for `room`. */
static void pass(enum shape from, enum shape to, int sent, int room, enum order order) {
    struct array out = make_filled(from, sent, world_rank());
    struct array in = make(to, room);
    MPI_Request request;
    MPI_Status status;
    int error, count;
    /* A type is freed while its operation is pending, as the standard allows. */
    if (order == RECEIVE_FIRST) {
        MPI_Irecv(in.start, in.count, in.type, previous(), 0, WORLD, &request);
        MPI_Type_free(&in.type);
        MPI_Barrier(WORLD);
        MPI_Send(out.start, out.count, out.type, next(), 0, WORLD);
        error = MPI_Wait(&request, &status);
    } else if (order == MESSAGE_FIRST) {
        MPI_Isend(out.start, out.count, out.type, next(), 0, WORLD, &request);
        MPI_Type_free(&out.type);
        MPI_Probe(previous(), 0, WORLD, &status);
        error = MPI_Recv(in.start, in.count, in.type, previous(), 0, WORLD, &status);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        error = MPI_Sendrecv(out.start, out.count, out.type, next(), 0,
                             in.start, in.count, in.type, previous(), 0, WORLD, &status);
    }
    REQUIRE(error == (sent > room ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
    MPI_Get_count(&status, MPI_INT, &count);
    REQUIRE(count == (sent > room ? room : sent));
    check(&in, count, previous());
    check(&out, sent, world_rank());
}

/* Every pair of shapes, with about N ints that fill the buffer, leave room in it, or do not fit. */
static void messages(int n) {
    int ints = n / GROUP * GROUP;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (enum shape from = 0; from < SHAPES; from++) {
        for (enum shape to = 0; to < SHAPES; to++) {
            for (enum order order = 0; order < ORDERS; order++) {
                pass(from, to, ints, ints, order);
                pass(from, to, ints, ints + GROUP, order);
                pass(from, to, ints, ints / 2 / GROUP * GROUP, order);
            }
        }
        struct array both = make_filled(from, ints, world_rank());
        MPI_Sendrecv_replace(both.start, both.count, both.type, next(), 0, previous(), 0, WORLD, MPI_STATUS_IGNORE);
        check(&both, ints, previous());
    }
}

/* A receive fills its buffer even though its request and its type have been freed. */
static void freed_receive(int n) {
    int ints = n / GROUP * GROUP;
    struct array out = make_filled(TRIPLES, ints, world_rank());
    struct array in = make(SHUFFLED, ints);
    MPI_Request request;
    MPI_Irecv(in.start, in.count, in.type, previous(), 0, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Type_free(&in.type);
    MPI_Ssend(out.start, out.count, out.type, next(), 0, WORLD);
    MPI_Barrier(WORLD);
    check(&in, ints, previous());
}

/* A user's operation on EVERY_THIRD. */
static void keep_left(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *count; i++) ((int *)right)[3 * i] = ((int *)left)[3 * i];
}

/* Each rank's part has about N ints. A buffer of all parts is SHUFFLED, and one of a single part is not. */
static void collectives(int n) {
    int rank = world_rank(), size = world_size();
    int ints = n / GROUP * GROUP, groups = n / GROUP;
    int *counts = allocate(size, sizeof *counts), *offsets = allocate(size, sizeof *offsets);
    MPI_Request request;
    MPI_Op op;
    for (int i = 0; i < size; i++) {
        counts[i] = groups;
        offsets[i] = i * groups;
    }

    struct array own = rank == 1 ? make_filled(TRIPLES, ints, 7) : make(BACKWARDS, ints);
    MPI_Ibcast(own.start, own.count, own.type, 1, WORLD, &request);
    MPI_Type_free(&own.type);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check(&own, ints, 7);

    own = make_filled(TRIPLES, ints, rank * ints);
    struct array all = make(SHUFFLED, size * ints);
    MPI_Gather(own.start, own.count, own.type, all.start, groups, all.type, 1, WORLD);
    check(&own, ints, rank * ints);
    own = make(BACKWARDS, ints);
    MPI_Scatterv(all.start, counts, offsets, all.type, own.start, own.count, own.type, 1, WORLD);
    check(&own, ints, rank * ints);
    check(&all, rank == 1 ? size * ints : 0, 0);

    for (int is_varying = 0; is_varying < 2; is_varying++) {
        all = make(SHUFFLED, size * ints);
        for (int i = rank * ints; i < (rank + 1) * ints; i++) all.memory[place(&all, i)] = i;
        if (is_varying) {
            MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_INT, all.start, counts, offsets, all.type, WORLD);
        } else {
            MPI_Allgather(MPI_IN_PLACE, 0, MPI_INT, all.start, groups, all.type, WORLD);
        }
        check(&all, size * ints, 0);

        /* The part for rank r holds what belongs at this rank's place in a count from r on. */
        all = make(SHUFFLED, size * ints);
        for (int i = 0; i < size * ints; i++) all.memory[place(&all, i)] = i / ints + rank * ints + i % ints;
        if (is_varying) {
            MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, MPI_INT, all.start, counts, offsets, all.type, WORLD);
        } else {
            MPI_Alltoall(MPI_IN_PLACE, 0, MPI_INT, all.start, groups, all.type, WORLD);
        }
        check(&all, size * ints, rank);
    }

    MPI_Op_create(keep_left, 0, &op);
    own = make_filled(EVERY_THIRD, ints, rank);
    struct array out = make(EVERY_THIRD, ints);
    MPI_Exscan(own.start, out.start, ints, own.type, op, WORLD);
    check(&out, rank == 0 ? 0 : ints, 0);
    out = make(EVERY_THIRD, ints);
    MPI_Iallreduce(own.start, out.start, ints, own.type, op, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check(&out, ints, 0);
    MPI_Allreduce(MPI_IN_PLACE, own.start, ints, own.type, op, WORLD);
    check(&own, ints, 0);
}

int main(int argc, char **argv) {
    static const struct test tests[] = {
        {"messages", messages},
        {"freed_receive", freed_receive},
        {"collectives", collectives},
    };
    return run_named(tests, LENGTH(tests), argc, argv);
}
