/* Random nested datatypes, whose sizes, bounds, contents and packed bytes are logged for the comparison with MPICH. Each
 * rank has its own seed, which is its rank. */
#include <stddef.h>

#include "check.h"

/* These take more arguments in their large-count forms, so both forms are called by name. */
#undef MPI_Type_get_envelope
#undef MPI_Type_get_contents

enum { TYPES = 150, MEMORY = 1 << 20 };
static unsigned char memory[MEMORY], packed[MEMORY], unpacked[MEMORY];
static unsigned long long seed;

static int below(int limit) {
    seed = seed * 6364136223846793005ULL + 1442695040888963407ULL;
    return (int)(seed >> 33) % limit;
}

static MPI_Datatype array_of(MPI_Datatype old, int is_distributed) {
    count_t sizes[2], lengths[2], starts[2];
    int how[2], blocks[2], grid[2], order = below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    MPI_Datatype made;
    for (int i = 0; i < 2; i++) {
        sizes[i] = 4 + below(4);
        lengths[i] = 1 + below(3);
        starts[i] = below(2);
        how[i] = (int[]){MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC}[below(3)];
        blocks[i] = how[i] == MPI_DISTRIBUTE_CYCLIC ? 1 + below(3) : MPI_DISTRIBUTE_DFLT_DARG;
        grid[i] = how[i] == MPI_DISTRIBUTE_NONE ? 1 : 2;
    }
    int ranks = grid[0] * grid[1];
    if (is_distributed) MPI_Type_create_darray(ranks, below(ranks), 2, sizes, how, blocks, grid, order, old, &made);
    else MPI_Type_create_subarray(2, sizes, lengths, starts, order, old, &made);
    return made;
}

/* No two blocks overlap, so that it can be unpacked into. Offsets in bytes keep the alignment of a double. */
static MPI_Datatype random_type(int depth) {
    MPI_Datatype basic[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_2INT, MPI_INTEGER8}, made;
    if (depth == 0) {
        MPI_Type_dup(basic[below(6)], &made);
        return made;
    }
    MPI_Datatype old = random_type(depth - 1), types[3] = {old, old, old};
    bytes_t lower, extent;
    MPI_Type_get_extent(old, &lower, &extent);
    count_t count = 1 + below(3), length = 1 + below(2), lengths[3] = {2, 1, length}, offsets[3] = {4, -2, 1};
    bytes_t unit = (extent + 7) / 8 * 8, bytes[3] = {4 * unit, -2 * unit, unit};
    int sign = below(2) ? 1 : -1;
    switch (below(11)) {
    case 0: MPI_Type_contiguous(count, old, &made); break;
    case 1: MPI_Type_vector(count, length, 3 * sign, old, &made); break;
    case 2: MPI_Type_create_hvector(count, length, 2 * unit * sign, old, &made); break;
    case 3: MPI_Type_indexed(count, lengths, offsets, old, &made); break;
    case 4: MPI_Type_create_hindexed(count, lengths, bytes, old, &made); break;
    case 5: MPI_Type_create_indexed_block(count, length, offsets, old, &made); break;
    case 6: MPI_Type_create_hindexed_block(count, length, bytes, old, &made); break;
    case 7: MPI_Type_create_struct(count, lengths, bytes, types, &made); break;
    case 8: MPI_Type_create_resized(old, lower - 8, unit + 16, &made); break;
    case 9: made = array_of(old, 0); break;
    default: made = array_of(old, 1);
    }
    MPI_Type_free(&old);
    return made;
}

static unsigned mix(unsigned hash, long long value) { return hash * 31 + (unsigned)value; }

static unsigned hash_of_contents(MPI_Datatype type) {
    MPI_Count lengths[4], counts[16];
    MPI_Aint addresses[16];
    MPI_Datatype types[3];
    int combiner, ints[16];
    MPI_Type_get_envelope_c(type, &lengths[0], &lengths[1], &lengths[2], &lengths[3], &combiner);
    if (combiner == MPI_COMBINER_NAMED) return MPI_Type_toint(type);
    if (lengths[2]) MPI_Type_get_contents_c(type, 16, 16, 16, lengths[3], ints, addresses, counts, types);
    else MPI_Type_get_contents(type, 16, 16, (int)lengths[3], ints, addresses, types);
    unsigned hash = combiner;
    for (int i = 0; i < lengths[0]; i++) hash = mix(hash, ints[i]);
    for (int i = 0; i < lengths[1]; i++) hash = mix(hash + 1, addresses[i]);
    for (int i = 0; i < lengths[2]; i++) hash = mix(hash + 2, counts[i]);
    for (int i = 0; i < lengths[3]; i++) {
        hash = mix(hash, hash_of_contents(types[i]));
        if (combiner != MPI_COMBINER_DUP) MPI_Type_free(&types[i]);
    }
    return hash;
}

static void examine(MPI_Datatype type) {
    bytes_t lower, extent, true_lower, true_extent;
    count_t bytes, room, position = 0, again = 0;
    MPI_Type_commit(&type);
    MPI_Type_size(type, &bytes);
    MPI_Type_get_extent(type, &lower, &extent);
    MPI_Type_get_true_extent(type, &true_lower, &true_extent);
    unsigned hash = 0;
    if (true_extent + extent < MEMORY / 2) {
        bytes_t base = -true_lower;
        MPI_Pack_size(2, type, WORLD, &room);
        MPI_Pack(memory + base, 2, type, packed, room, &position, WORLD);
        for (int i = 0; i < position; i++) hash = mix(hash, packed[i]);
        MPI_Unpack(packed, position, &again, unpacked + base, 2, type, WORLD);
        MPI_Pack(unpacked + base, 2, type, packed, MEMORY, &again, WORLD);
        EXPECT(position == 2 * bytes && memcmp(packed, packed + position, position) == 0, 1);
    }
    logged += snprintf(logs[rank] + logged, LOG_BYTES - logged, "%d: size %ld, bounds %ld+%ld, true %ld+%ld, %x, %x\n", rank,
                       (long)bytes, (long)lower, (long)extent, (long)true_lower, (long)true_extent, hash,
                       hash_of_contents(type));
    MPI_Type_free(&type);
}

struct mixed {
    short small;
    long large[2];
    double real;
};

static void signatures(void) {
    struct mixed out[2] = {{0x102, {-3, 4}, 0.5}, {5, {6, 7}, 8}}, in[2];
    count_t lengths[3] = {1, 2, 1}, count;
    bytes_t offsets[3] = {0, offsetof(struct mixed, large), offsetof(struct mixed, real)}, bytes, position = 0;
    MPI_Datatype types[3] = {MPI_SHORT, MPI_LONG, MPI_DOUBLE}, type;
    MPI_Status status;
    MPI_Type_create_struct(3, lengths, offsets, types, &type);
    MPI_Type_commit(&type);
    MPI_Sendrecv(out, 26 + 2 + 8, MPI_BYTE, 0, 0, in, 2, type, 0, 0, MPI_COMM_SELF, &status);
    MPI_Get_elements(&status, type, &count);
    EXPECT(count, 6);
    MPI_Pack_external_size("external32", 4, MPI_LONG, &bytes);
    EXPECT(bytes, 16);
    MPI_Pack_external("external32", out[0].large, 2, MPI_LONG, packed, bytes, &position);
    MPI_Pack_external("external32", &out[0].real, 1, MPI_DOUBLE, packed, bytes, &position);
    EXPECT(memcmp(packed, "\xff\xff\xff\xfd\0\0\0\4\x3f\xe0\0\0\0\0\0\0", 16), 0);
    position = 0;
    MPI_Unpack_external("external32", packed, bytes, &position, in[1].large, 2, MPI_LONG);
    EXPECT(in[1].large[0], -3);
    MPI_Type_free(&type);
}

static void queries(void) {
    MPI_Datatype type, again;
    MPI_Count bytes, lower, extent;
    int ints, addresses, types, combiner;
    MPI_Type_contiguous(1 << 30, MPI_DOUBLE, &type);
    MPI_Type_size_x(type, &bytes);
    MPI_Type_get_extent_x(type, &lower, &extent);
    EXPECT(bytes == 8LL << 30 && extent == bytes, 1);
    MPI_Type_get_true_extent_x(MPI_DOUBLE_INT, &lower, &extent);
    EXPECT(extent, 12);
    MPI_Type_get_value_index(MPI_DOUBLE, MPI_INT, &type);
    EXPECT(type == MPI_DOUBLE_INT, 1);
    MPI_Type_match_size(MPI_TYPECLASS_REAL, 8, &type);
    MPI_Type_size_x(type, &bytes);
    EXPECT(bytes, 8);
    MPI_Type_create_f90_complex(6, MPI_UNDEFINED, &type);
    MPI_Type_size_x(type, &bytes);
    EXPECT(bytes, 8);
    MPI_Type_create_f90_real(15, 300, &type);
    MPI_Type_create_f90_real(15, 300, &again);
    MPI_Type_get_envelope(type, &ints, &addresses, &types, &combiner);
    EXPECT(type == again && ints == 2 && combiner == MPI_COMBINER_F90_REAL, 1);
    MPI_Type_create_f90_integer(9, &type);
    MPI_Allreduce(&rank, &ints, 1, type, MPI_MAX, WORLD);
    EXPECT(ints, size - 1);
    double located[2] = {rank % 2, rank};
    MPI_Allreduce(MPI_IN_PLACE, located, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, WORLD);
    EXPECT(located[1], 1);
    EXPECT(MPI_Aint_diff(MPI_Aint_add(40, 2), 2), 40);
}

int main(void) {
    MPI_Init(NULL, NULL);
    begin();
    seed = rank;
    for (int i = 0; i < MEMORY; i++) memory[i] = (unsigned char)below(256);
    for (int i = 0; i < TYPES; i++) examine(random_type(1 + i % 3));
    signatures();
    queries();
    return end();
}
