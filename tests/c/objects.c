/* The environment, communicators, groups, grids and datatypes. */
#include <stddef.h>

#include "check.h"

static int a, b;
#define A_AFTER(call) (call, a)

static void environment(void) {
    char text[MPI_MAX_LIBRARY_VERSION_STRING], *memory;
    int *bound;
    double start = MPI_Wtime();
    EXPECT(A_AFTER(MPI_Initialized(&a)), 1);
    EXPECT(A_AFTER(MPI_Query_thread(&a)), MPI_THREAD_FUNNELED);
    EXPECT(A_AFTER(MPI_Get_version(&a, &b)), 5);
#ifdef MPI_ABI_VERSION
    EXPECT(A_AFTER(MPI_Abi_get_version(&a, &b)), 1);
#else
    EXPECT(A_AFTER(MPI_Abi_get_version(&a, &b)), -1);
#endif
    EXPECT(A_AFTER(MPI_Get_library_version(text, &a)) > 0, 1);
    MPI_Get_processor_name(text, &a);
    EXPECT(a == (int)strlen(text), 1);
    EXPECT(MPI_Wtime() >= start && MPI_Wtick() > 0 && MPI_Pcontrol(1) == MPI_SUCCESS, 1);
    MPI_Alloc_mem(10000, MPI_INFO_NULL, &memory);
    memory[9999] = 1;
    EXPECT(MPI_Free_mem(memory), MPI_SUCCESS);
    EXPECT(A_AFTER(MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &a)) && *bound >= 32767, 1);
}

static void communicators(void) {
    MPI_Comm made;
    MPI_Group world, some, rest, group;
    int picked[2] = {3, 1}, asked[3] = {1, 0, MPI_PROC_NULL}, got[3];
    EXPECT(A_AFTER(MPI_Comm_size(MPI_COMM_SELF, &a)), 1);
    MPI_Comm_dup(WORLD, &made);
    EXPECT(A_AFTER(MPI_Comm_compare(WORLD, made, &a)), MPI_CONGRUENT);
    MPI_Comm_free(&made);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &made);
    EXPECT(A_AFTER(MPI_Comm_compare(WORLD, made, &a)), MPI_SIMILAR);
    MPI_Comm_split(WORLD, rank ? rank % 2 : MPI_UNDEFINED, 0, &made);
    EXPECT(made == MPI_COMM_NULL ? -1 : A_AFTER(MPI_Comm_rank(made, &a)), rank ? (rank - 1) / 2 : -1);

    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 2, picked, &some);
    MPI_Group_excl(world, 2, picked, &rest);
    EXPECT(A_AFTER(MPI_Group_size(rest, &a)), size - 2);
    EXPECT(A_AFTER(MPI_Group_rank(some, &a)), rank == 3 ? 0 : rank == 1 ? 1 : MPI_UNDEFINED);
    MPI_Group_translate_ranks(world, 3, asked, some, got);
    EXPECT(got[0] == 1 && got[1] == MPI_UNDEFINED && got[2] == MPI_PROC_NULL, 1);
    MPI_Group_union(some, rest, &group);
    EXPECT(A_AFTER(MPI_Group_compare(group, world, &a)), MPI_SIMILAR);
    MPI_Group_difference(world, some, &group);
    EXPECT(A_AFTER(MPI_Group_compare(group, rest, &a)), MPI_IDENT);
    MPI_Group_intersection(some, rest, &group);
    EXPECT(group == MPI_GROUP_EMPTY, 1);
    MPI_Comm_create(WORLD, some, &made);
    MPI_Group_free(&some);
    a = rank;
    if (made != MPI_COMM_NULL) MPI_Bcast(&a, 1, MPI_INT, 0, made);
    EXPECT(a, rank == 1 ? 3 : rank);
}

static void grids(void) {
    int dims[3] = {0, 3, 0}, periods[2] = {1, 0}, coords[2], remains[2] = {0, 1};
    MPI_Comm grid, row;
    MPI_Dims_create(36, 3, dims);
    EXPECT(100 * dims[0] + 10 * dims[1] + dims[2], 433);
    dims[0] = dims[1] = 2;
    MPI_Cart_create(WORLD, 2, dims, periods, 0, &grid);
    EXPECT(grid == MPI_COMM_NULL, rank > 3);
    if (rank > 3) return;
    EXPECT(A_AFTER(MPI_Topo_test(grid, &a)) == MPI_CART && A_AFTER(MPI_Cartdim_get(grid, &a)) == 2, 1);
    MPI_Cart_get(grid, 2, dims, periods, coords);
    EXPECT(2 * coords[0] + coords[1] + 10 * periods[0], rank + 10);
    MPI_Cart_coords(grid, 3, 2, coords);
    coords[0] -= 4;
    EXPECT(A_AFTER(MPI_Cart_rank(grid, coords, &a)), 3);
    EXPECT(A_AFTER(MPI_Cart_shift(grid, 0, 1, &a, &b)), rank ^ 2);
    EXPECT(A_AFTER(MPI_Cart_shift(grid, 1, 1, &a, &b)), rank % 2 ? rank - 1 : MPI_PROC_NULL);
    MPI_Cart_sub(grid, remains, &row);
    MPI_Allreduce(&rank, &a, 1, MPI_INT, MPI_SUM, row);
    EXPECT(a, rank < 2 ? 1 : 5);
}

/* Checks a type of ints by its bounds, and by which of the numbers 0 to 9 two of it pick. */
static void picks(MPI_Datatype type, int lower, int extent, long digits) {
    int from[10] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, got[10], back[10] = {0}, count;
    MPI_Aint bounds[2];
    MPI_Status status;
    long number = 0, restored = 0;
    MPI_Type_commit(&type);
    MPI_Type_get_extent(type, bounds, bounds + 1);
    EXPECT(100 * bounds[0] + bounds[1], 4 * (100 * lower + extent));
    MPI_Sendrecv(from + 1, 2, type, 0, 0, got, 10, MPI_INT, 0, 0, MPI_COMM_SELF, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    MPI_Sendrecv(got, count - 1, MPI_INT, 0, 0, back + 1, 2, type, 0, 0, MPI_COMM_SELF, &status);
    for (int i = 0; i < count; i++) number = 10 * number + got[i], restored = 10 * restored + back[got[i]];
    EXPECT(number == digits && restored == digits / 10 * 10 && A_AFTER(MPI_Type_size(type, &a)) == 2 * count, 1);
    MPI_Type_free(&type);
}

static void datatypes(void) {
    struct record { char letter; double weight; short count; } out[2] = {{'a', 1.5, 2}, {'b', 2.5, 3}}, in[2];
    int lengths[3] = {2, 1, 1}, offsets[2] = {2, 0};
    MPI_Aint bytes[3] = {4, -4}, lower, extent;
    MPI_Datatype type, inner, fields[3] = {MPI_CHAR, MPI_DOUBLE, MPI_SHORT};
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Type_contiguous(2, MPI_INT, &type), picks(type, 0, 2, 1234);
    MPI_Type_vector(2, 1, 3, MPI_INT, &type), picks(type, 0, 4, 1458);
    MPI_Type_create_hvector(2, 1, 8, MPI_INT, &type), picks(type, 0, 3, 1346);
    MPI_Type_indexed(2, lengths, offsets, MPI_INT, &type), picks(type, 0, 4, 341785);
    MPI_Type_create_hindexed(2, lengths, bytes, MPI_INT, &type), picks(type, -1, 4, 230674);
    MPI_Type_create_resized(MPI_INT, -4, 8, &inner);
    MPI_Type_contiguous(2, inner, &type), picks(type, -1, 4, 1357);

    lengths[0] = 1;
    bytes[0] = 0, bytes[1] = offsetof(struct record, weight), bytes[2] = offsetof(struct record, count);
    MPI_Type_create_struct(3, lengths, bytes, fields, &inner);
    MPI_Type_commit(&inner);
    MPI_Type_get_extent(inner, &lower, &extent);
    EXPECT(extent, sizeof(struct record));
    MPI_Get_address(out, bytes);
    lengths[0] = 2;
    MPI_Type_create_struct(1, lengths, bytes, &inner, &type);
    MPI_Type_commit(&type);
    MPI_Sendrecv(MPI_BOTTOM, 1, type, 0, 0, in, 2, inner, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    EXPECT(in[1].letter == 'b' && in[1].weight == 2.5 && in[1].count == 3, 1);
    MPI_Type_set_name(type, "records");
    EXPECT(A_AFTER(MPI_Type_get_name(type, name, &a)), 7);
    MPI_Type_get_name(MPI_DOUBLE_INT, name, &a);
    EXPECT(strcmp(name, "MPI_DOUBLE_INT") == 0 && A_AFTER(MPI_Type_size(MPI_DOUBLE_INT, &a)) == 12, 1);
}

int main(void) {
    if (A_AFTER(MPI_Initialized(&a))) return 1;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &a);
    begin();
    environment();
    communicators();
    grids();
    datatypes();
    EXPECT(A_AFTER(MPI_Finalized(&a)), 0);
    return end() || !A_AFTER(MPI_Finalized(&a));
}
