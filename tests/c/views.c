/* Files: random views against a sequential writer, long calls, atomic mode, and what can go wrong. */
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include "require.h"

#define ANEW (MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE)
#define OK(call) REQUIRE((call) == MPI_SUCCESS)

static MPI_File file;
static MPI_Status status;

static int below(int limit) { return random() % limit; }

static int moved(MPI_Datatype type) {
    int count;
    MPI_Get_count(&status, type, &count);
    return count;
}

/* Bytes in nested strides and lists. Unless it `is_ordered`, they may go backwards, which MPI does not allow a view. */
static MPI_Datatype random_type(int depth, int is_ordered) {
    MPI_Datatype inner = depth ? random_type(depth - 1, is_ordered) : MPI_BYTE, type, resized;
    int count = 1 + below(6), length = 1 + below(depth ? 3 : below(9) ? 20 : 900), lengths[6], offsets[6], end = 0;
    for (int i = 0; i < count; i++) {
        int place = is_ordered ? i : count - 1 - i;
        lengths[place] = 1 + below(length), offsets[place] = end + below(length), end = offsets[place] + lengths[place];
    }
    if (below(2)) MPI_Type_indexed(count, lengths, offsets, inner, &type);
    else MPI_Type_vector(count, length, length + below(2 * length), inner, &type);
    MPI_Aint lower, extent;
    MPI_Type_get_true_extent(type, &lower, &extent);
    MPI_Type_create_resized(type, 0, lower + extent + below(2) * below(depth == 1 ? 9000 : 30), &resized);
    MPI_Type_free(&type);
    if (depth) MPI_Type_free(&inner);
    return resized;
}

enum { FILE_BYTES = 1 << 19 };

/* One rank's part in a call. `places` has the file offset of each of its bytes. */
struct part {
    MPI_Datatype type;
    int displacement, offset, bytes, places[FILE_BYTES];
};

static void choose(struct part *part, int rank, int piece, int is_ordered) {
    static unsigned char digits[3][FILE_BYTES], packed[FILE_BYTES];
    for (int i = 0; !digits[0][FILE_BYTES - 1]; i++) digits[0][i] = i, digits[1][i] = i >> 8, digits[2][i] = i >> 16;
    if (piece) MPI_Type_create_subarray(1, (int[]){piece * world_size()}, &piece, (int[]){piece * rank}, MPI_ORDER_C, MPI_BYTE, &part->type);
    else part->type = random_type(below(3), is_ordered);
    MPI_Type_commit(&part->type);
    MPI_Aint lower, extent;
    MPI_Type_get_extent(part->type, &lower, &extent);
    part->displacement = piece ? 7 : below(5000);
    int tiles = (FILE_BYTES - part->displacement) / extent, all = 0;
    /* Packing an image of the file gives the offsets, with none of the code for files. */
    for (int digit = 0; digit < 3; digit++) {
        all = 0, MPI_Pack(digits[digit] + part->displacement, tiles, part->type, packed, FILE_BYTES, &all, SELF);
        for (int i = 0; i < all; i++) part->places[i] = (digit ? part->places[i] : 0) | packed[i] << 8 * digit;
    }
    part->offset = below(all / 4 + 1);
    part->bytes = below(6) ? below((all - part->offset) / (below(2) ? 1 : 50) + 1) : 0;
    memmove(part->places, part->places + part->offset, part->bytes * sizeof(int));
}

/* Reads or writes `part` of the file, from every `step`th byte of `data`. */
static void move(struct part *part, unsigned char *data, int step, int way, int is_write) {
    MPI_Datatype memory;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Type_create_resized(MPI_BYTE, 0, step, &memory), MPI_Type_commit(&memory);
    if (way == 0 && is_write) OK(MPI_File_write_at(file, part->offset, data, part->bytes, memory, &status));
    else if (way == 0) OK(MPI_File_read_at(file, part->offset, data, part->bytes, memory, &status));
    else if (way == 1 && is_write) OK(MPI_File_iwrite_at_all(file, part->offset, data, part->bytes, memory, &request));
    else if (way == 1) OK(MPI_File_iread_at_all(file, part->offset, data, part->bytes, memory, &request));
    else if (is_write) OK(MPI_File_write_at_all(file, part->offset, data, part->bytes, memory, &status));
    else OK(MPI_File_read_at_all(file, part->offset, data, part->bytes, memory, &status));
    if (way == 1) OK(MPI_Wait(&request, &status));
    MPI_Type_free(&memory);
}

static void set_view(struct part *part, MPI_Info hints) {
    OK(MPI_File_set_view(file, part->displacement, MPI_BYTE, part->type, "native", hints));
    MPI_Type_free(&part->type);
}

static MPI_Info random_hints(void) {
    MPI_Info hints;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "cb_buffer_size", (char *[]){"0", "1000", "8192", "70001"}[below(4)]);
    MPI_Info_set(hints, "striping_unit", (char *[]){"0", "1", "100"}[below(3)]);
    MPI_Info_set(hints, "cb_nodes", (char *[]){"0", "1", "3", "99"}[below(4)]);
    MPI_Info_set(hints, below(2) ? "romio_cb_write" : "romio_cb_read", below(2) ? "enable" : "automatic");
    return hints;
}

static int seed;
static void say_seed(void) {
    if (seed) fprintf(stderr, "the seed was %d\n", seed);
}

/* Ranks may write the same byte, and then write the same value. */
static void random_views(int seeds) {
    static struct part own, other;
    static unsigned char expected[FILE_BYTES], found[FILE_BYTES + 1], data[3 * FILE_BYTES];
    atexit(say_seed);
    for (seed = 1; seed <= seeds; seed++) {
        srandom(100 * seed + world_size());
        int length = below(2) * below(FILE_BYTES), is_ordered = below(4);
        for (int i = 0; i < FILE_BYTES; i++) expected[i] = i < length ? 128 + i % 101 : 0;
        FILE *plain = world_rank() ? NULL : fopen("views", "w");
        if (plain) fwrite(expected, 1, length, plain), fclose(plain);
        MPI_Info hints = random_hints();
        OK(MPI_File_open(WORLD, "views", ANEW, hints, &file));

        for (int is_write = 1; is_write >= 0; is_write--) {
            int piece = below(2) * (1 + below(300)), way = below(6), step = 1 + below(3) * below(2);
            for (int rank = 0; rank < world_size(); rank++) {
                struct part *part = rank == world_rank() ? &own : &other;
                choose(part, rank, piece, is_ordered);
                for (int i = 0; is_write && i < part->bytes; i++) {
                    expected[part->places[i]] = 1 + part->places[i] % 127;
                    if (part->places[i] >= length) length = part->places[i] + 1;
                }
                if (part == &other) MPI_Type_free(&other.type);
            }
            memset(data, 255, own.bytes * step);
            for (int i = 0; is_write && i < own.bytes; i++) data[i * step] = expected[own.places[i]];
            set_view(&own, MPI_INFO_NULL);
            move(&own, data, step, way, is_write);
            int within = 0;
            while (within < own.bytes && own.places[within] < length) within++;
            REQUIRE(moved(MPI_BYTE) == within);
            for (int i = 0; i < own.bytes * step; i++)
                REQUIRE(data[i] == (i % step || i / step >= within ? 255 : expected[own.places[i / step]]));
            MPI_Barrier(WORLD);
        }
        if ((plain = world_rank() ? NULL : fopen("views", "r"))) {
            REQUIRE(fread(found, 1, sizeof found, plain) == (size_t)length && !memcmp(found, expected, length));
            fclose(plain);
        }
        OK(MPI_File_close(&file));
        MPI_Info_free(&hints);
    }
    seed = 0;
}

static void interleave(MPI_Datatype element, int piece, const char *representation) {
    MPI_Datatype view;
    MPI_Type_create_subarray(1, (int[]){piece * world_size()}, &piece, (int[]){piece * world_rank()}, MPI_ORDER_C, element, &view);
    MPI_Type_commit(&view);
    OK(MPI_File_set_view(file, 0, element, view, representation, MPI_INFO_NULL));
    MPI_Type_free(&view);
}

static long peak_mib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss >> 10;
}

/* Rank 0 has `mib` in pieces of so many longs, and the others as much, up to 64. */
static void long_call(int mib, int piece, const char *representation) {
    int count = (world_rank() && mib > 64 ? 64 : mib) << 17;
    long *data = allocate(count, sizeof(long));
    for (int i = 0; i < count; i++) data[i] = i - world_rank();
    long before = peak_mib();
    OK(MPI_File_open(WORLD, "long", ANEW, MPI_INFO_NULL, &file));
    interleave(MPI_LONG, piece, representation);
    OK(MPI_File_write_at_all(file, 0, data, count, MPI_LONG, &status));
    memset(data, 0, count * sizeof(long));
    OK(MPI_File_read_at_all(file, 0, data, count, MPI_LONG, &status));
    REQUIRE(moved(MPI_LONG) == count && peak_mib() - before < 64);
    for (int i = 0; i < count; i++) REQUIRE(data[i] == i - world_rank());
    OK(MPI_File_close(&file));
}

static void small_pieces(int mib) { long_call(mib, 5, "native"); }
static void one_piece(int mib) { long_call(mib, mib << 17, "native"); }
static void converted(int mib) { long_call(mib, 5, "external32"); }

static void expect_class(int code, int class) {
    char text[MPI_MAX_ERROR_STRING];
    MPI_Error_string(code, text, &(int){0});
    if (code != class || world_rank() == world_size() - 1) puts(text);
    REQUIRE(code == class);
}

/* Uses the file $FILE. Something on the way must fail with `class`, on every rank. */
static void fails(int class) {
    enum { COUNT = 1 << 19 };
    int *data = allocate(COUNT, sizeof(int));
    MPI_Request request;
    int code = MPI_File_open(WORLD, getenv("FILE") ?: "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    if (!code) interleave(MPI_INT, 10, "native"), code = MPI_File_write_all(file, data, COUNT, MPI_INT, &status);
    if (!code) code = MPI_File_read_at_all(file, 0, data, COUNT, MPI_INT, &status);
    if (!code) code = MPI_File_iwrite_all(file, data, 1000, MPI_INT, &request);
    /* A look at a failed request leaves its error for the wait. */
    for (int is_done = code; !is_done && !MPI_Request_get_status(request, &is_done, &status);) {}
    if (!code) code = MPI_Wait(&request, &status);
    if (!code) code = MPI_File_sync(file);
    if (!code) code = MPI_File_close(&file);
    expect_class(code, class);
    if (file != MPI_FILE_NULL) MPI_File_close(&file);
}

static void mistakes(int unused) {
    (void)unused;
    int is_last = world_rank() == world_size() - 1, word = 0;
    MPI_Offset offset;
    MPI_Aint extent;
    MPI_File other;
    OK(MPI_File_open(WORLD, "data", ANEW, MPI_INFO_NULL, &file));
    expect_class(MPI_File_open(WORLD, "data", ANEW | MPI_MODE_EXCL, MPI_INFO_NULL, &other), MPI_ERR_FILE_EXISTS);
    expect_class(MPI_File_open(WORLD, "data", is_last ? MPI_MODE_RDWR : MPI_MODE_RDONLY, MPI_INFO_NULL, &other), MPI_ERR_NOT_SAME);
    expect_class(MPI_File_open(WORLD, is_last ? "data" : "new", ANEW, MPI_INFO_NULL, &other), MPI_ERR_BAD_FILE);
    REQUIRE(world_rank() > 0 || access("new", F_OK) != 0);
    expect_class(MPI_File_open(WORLD, ".", MPI_MODE_RDONLY, MPI_INFO_NULL, &other), MPI_ERR_BAD_FILE);
    expect_class(MPI_File_delete("new", MPI_INFO_NULL), MPI_ERR_NO_SUCH_FILE);
    expect_class(MPI_File_sync(other), MPI_ERR_FILE);
    expect_class(MPI_File_set_size(file, is_last), MPI_ERR_NOT_SAME);
    expect_class(is_last ? MPI_File_sync(file) : MPI_File_write_all(file, &word, 1, MPI_INT, &status), MPI_ERR_NOT_SAME);
    expect_class(MPI_File_write_at_all(file, -is_last, &word, 1, MPI_INT, &status), MPI_ERR_ARG);
    expect_class(MPI_File_write_at(file, ~(1ull << 63), &word, 1, MPI_INT, &status), MPI_ERR_ARG);
    expect_class(MPI_File_seek_shared(file, -1, MPI_SEEK_SET), MPI_ERR_ARG);
    expect_class(MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "mine", MPI_INFO_NULL), MPI_ERR_UNSUPPORTED_DATAREP);
    expect_class(MPI_File_set_view(file, 0, MPI_INT, MPI_SHORT, "native", MPI_INFO_NULL), MPI_ERR_TYPE);
    expect_class(MPI_File_read_all_end(file, &word, &status), MPI_ERR_OTHER);

    interleave(MPI_LONG, 3, "external32");
    MPI_File_get_byte_offset(file, 3, &offset), MPI_File_get_type_extent(file, MPI_LONG_INT, &extent);
    REQUIRE(offset == 12 * (world_size() + world_rank()) && extent == 8);
    expect_class(MPI_File_write_all(file, (long[]){(long)is_last << 40}, 1, MPI_LONG, &status), is_last ? MPI_ERR_CONVERSION : MPI_ERR_ARG);

    OK(MPI_File_open(WORLD, "data", MPI_MODE_WRONLY | MPI_MODE_SEQUENTIAL, MPI_INFO_NULL, &other));
    expect_class(MPI_File_read_shared(other, &word, 1, MPI_INT, &status), MPI_ERR_ACCESS);
    expect_class(MPI_File_write(other, &word, 1, MPI_INT, &status), MPI_ERR_UNSUPPORTED_OPERATION);
    OK(MPI_File_write_ordered(other, &word, 1, MPI_INT, &status));
    OK(MPI_File_set_view(other, MPI_DISPLACEMENT_CURRENT, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    MPI_File_get_byte_offset(other, 0, &offset);
    REQUIRE(offset == 4 * world_size());
    OK(MPI_File_close(&other));
    OK(MPI_File_close(&file));
}

static void *overwrite(void *rounds) {
    enum { COUNT = 200 };
    int data[COUNT];
    for (long round = 0; round < (long)rounds; round++) {
        for (int i = 0, value = random(); i < COUNT; i++) data[i] = value + world_rank();
        OK(MPI_File_write_at(file, 0, data, COUNT, MPI_INT, MPI_STATUS_IGNORE));
        OK(MPI_File_read_at(file, 0, data, COUNT, MPI_INT, MPI_STATUS_IGNORE));
        for (int i = 1; i < COUNT; i++) REQUIRE(data[i] == data[0]);
    }
    return NULL;
}

/* All threads of all ranks write the same pieces, and none may see a mixture. */
static void atomic(int rounds) {
    MPI_Datatype gapped;
    pthread_t thread;
    MPI_Type_create_resized(MPI_INT, 0, 64, &gapped), MPI_Type_commit(&gapped);
    OK(MPI_File_open(WORLD, "data", ANEW, MPI_INFO_NULL, &file));
    OK(MPI_File_set_view(file, 0, MPI_INT, gapped, "native", MPI_INFO_NULL));
    OK(MPI_File_set_atomicity(file, 1));
    pthread_create(&thread, NULL, overwrite, (void *)(long)rounds);
    overwrite((void *)(long)rounds);
    pthread_join(thread, NULL);
    OK(MPI_File_close(&file));
}

int main(int argc, char **argv) {
    static const struct test tests[] = {
        {"random", random_views}, {"small_pieces", small_pieces}, {"one_piece", one_piece},
        {"converted", converted}, {"fails", fails},               {"mistakes", mistakes},
    };
    if (strcmp(argv[1], "atomic")) return run_named(tests, LENGTH(tests), argc, argv);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &(int){0});
    atomic(atoi(argv[2]));
    return MPI_Finalize();
}
