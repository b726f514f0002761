/* Every function on files. */
#include "check.h"

enum { N = 6 };
static MPI_File file;
static MPI_Status status;
static MPI_Request request;
static int sent[N], got[N], handled;

static void note_error(MPI_File *object, int *code, ...) {
    (void)object;
    handled = class_of(*code);
}

static int moved(MPI_Datatype type) {
    count_t count;
    MPI_Get_count(&status, type, &count);
    return count;
}

static MPI_Offset ask(int (*function)(MPI_File, MPI_Offset *)) {
    MPI_Offset answer;
    function(file, &answer);
    return answer;
}

static void settle(void) {
    MPI_File_sync(file);
    MPI_Barrier(WORLD);
    MPI_File_sync(file);
}

/* Each rank has two ints in turn. */
static void interleave(const char *representation, MPI_Datatype element, int bytes) {
    MPI_Datatype pairs;
    MPI_Type_create_subarray(1, (count_t[]){2 * size}, (count_t[]){2}, (count_t[]){2 * rank}, MPI_ORDER_C, element, &pairs);
    MPI_Type_commit(&pairs);
    MPI_File_set_view(file, 16, element, pairs, representation, MPI_INFO_NULL);
    MPI_Type_free(&pairs);
    MPI_Offset offset;
    MPI_File_get_byte_offset(file, 3, &offset);
    EXPECT(offset, 16 + bytes * (2 * size + 2 * rank + 1));
}

/* Runs `write` and `read` on new data. Each is an expression that fills `status`. */
#define ROUND_TRIP(write, read)                                             \
    do {                                                                    \
        for (int i = 0; i < N; i++) sent[i] = 1000 * __LINE__ + 10 * rank + i; \
        MPI_File_seek(file, 0, MPI_SEEK_SET);                               \
        write;                                                              \
        EXPECT(moved(MPI_INT), N);                                          \
        settle();                                                           \
        MPI_File_seek(file, 0, MPI_SEEK_SET);                               \
        read;                                                               \
        EXPECT(moved(MPI_INT), N);                                          \
        EXPECT(memcmp(sent, got, sizeof got), 0);                           \
    } while (0)
#define SENT sent, N, MPI_INT
#define GOT got, N, MPI_INT
#define WAIT MPI_Wait(&request, &status)

static void own_pointers_and_offsets(void) {
    interleave("native", MPI_INT, 4);
    ROUND_TRIP(MPI_File_write(file, SENT, &status), MPI_File_read_at_all(file, 0, GOT, &status));
    ROUND_TRIP(MPI_File_write_all(file, SENT, &status), MPI_File_read_at(file, 0, GOT, &status));
    ROUND_TRIP(MPI_File_write_at(file, 0, SENT, &status), MPI_File_read_all(file, GOT, &status));
    ROUND_TRIP(MPI_File_write_at_all(file, 0, SENT, &status), MPI_File_read(file, GOT, &status));
    ROUND_TRIP((MPI_File_iwrite(file, SENT, &request), WAIT), (MPI_File_iread_at_all(file, 0, GOT, &request), WAIT));
    ROUND_TRIP((MPI_File_iwrite_all(file, SENT, &request), WAIT), (MPI_File_iread_at(file, 0, GOT, &request), WAIT));
    ROUND_TRIP((MPI_File_iwrite_at(file, 0, SENT, &request), WAIT), (MPI_File_iread_all(file, GOT, &request), WAIT));
    ROUND_TRIP((MPI_File_iwrite_at_all(file, 0, SENT, &request), WAIT), (MPI_File_iread(file, GOT, &request), WAIT));
    ROUND_TRIP((MPI_File_write_all_begin(file, SENT), MPI_File_write_all_end(file, sent, &status)),
               (MPI_File_read_at_all_begin(file, 0, GOT), MPI_File_read_at_all_end(file, got, &status)));
    ROUND_TRIP((MPI_File_write_at_all_begin(file, 0, SENT), MPI_File_write_at_all_end(file, sent, &status)),
               (MPI_File_read_all_begin(file, GOT), MPI_File_read_all_end(file, got, &status)));
    EXPECT(ask(MPI_File_get_position), N);
    MPI_File_seek(file, -2, MPI_SEEK_CUR);
    EXPECT(ask(MPI_File_get_position), N - 2);
    MPI_File_seek(file, -1, MPI_SEEK_END);
    EXPECT(ask(MPI_File_get_position), N - 1);
    EXPECT(ask(MPI_File_get_size), 16 + size * sizeof sent);

    MPI_Offset displacement;
    MPI_Datatype etype, filetype;
    char representation[MPI_MAX_DATAREP_STRING];
    count_t bytes;
    MPI_File_get_view(file, &displacement, &etype, &filetype, representation);
    MPI_Type_size(filetype, &bytes);
    EXPECT(displacement == 16 && etype == MPI_INT && bytes == 8 && !strcmp(representation, "native"), 1);
    MPI_Type_free(&filetype);
}

#define REWIND MPI_File_seek_shared(file, 0, MPI_SEEK_SET)

static void shared_pointer(void) {
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    ROUND_TRIP(MPI_File_write_ordered(file, SENT, &status), MPI_File_read_at(file, rank * N, GOT, &status));
    EXPECT(ask(MPI_File_get_position_shared), size * N);
    MPI_Barrier(WORLD);
    ROUND_TRIP((REWIND, MPI_File_write_ordered_begin(file, SENT), MPI_File_write_ordered_end(file, sent, &status)),
               (REWIND, MPI_File_read_ordered(file, GOT, &status)));
    ROUND_TRIP(MPI_File_write_at(file, rank * N, SENT, &status),
               (REWIND, MPI_File_read_ordered_begin(file, GOT), MPI_File_read_ordered_end(file, got, &status)));
    REWIND;
    int one = 1 << rank, sum;
    MPI_File_write_shared(file, &one, 1, MPI_INT, &status);
    MPI_File_iwrite_shared(file, &one, 1, MPI_INT, &request), WAIT;
    settle();
    MPI_File_seek_shared(file, -2 * size, MPI_SEEK_CUR);
    MPI_File_read_shared(file, got, 1, MPI_INT, &status);
    MPI_File_iread_shared(file, got + 1, 1, MPI_INT, &request), WAIT;
    one = got[0] + got[1];
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT(sum, 2 * ((1 << size) - 1));
}

static void sizes_and_representations(void) {
    MPI_File_set_size(file, 10);
    MPI_File_read_at(file, 0, GOT, &status);
    EXPECT(moved(MPI_BYTE), 10);
    MPI_Barrier(WORLD);
    MPI_File_preallocate(file, 100);
    EXPECT(ask(MPI_File_get_size), 100);
    MPI_Barrier(WORLD);

    bytes_t extent;
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "external32", MPI_INFO_NULL);
    MPI_File_get_type_extent(file, MPI_DOUBLE, &extent);
    EXPECT(extent, 8);
    MPI_File_write_at_all(file, rank, (int[]){0x01020300 + rank}, 1, MPI_INT, &status);
    settle();
    MPI_File_read_at(file, next, got, 1, MPI_INT, &status);
    EXPECT(got[0], 0x01020300 + next);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_read_at(file, 0, got, 1, MPI_INT, &status);
    EXPECT(got[0], 0x00030201);
}

static void properties(void) {
    int number;
    char text[MPI_MAX_INFO_VAL];
    MPI_Group group;
    MPI_Info info;
    MPI_File_get_amode(file, &number);
    EXPECT(number, MPI_MODE_CREATE | MPI_MODE_RDWR);
    MPI_File_get_group(file, &group);
    MPI_Group_size(group, &number);
    EXPECT(number, size);
    MPI_Group_free(&group);
    MPI_File_set_atomicity(file, 1);
    MPI_File_get_atomicity(file, &number);
    EXPECT(number, 1);
    ROUND_TRIP(MPI_File_write_at_all(file, rank * N, SENT, &status), MPI_File_read_at(file, rank * N, GOT, &status));
    MPI_Info_create(&info);
    MPI_Info_set(info, "cb_buffer_size", "2097152");
    MPI_File_set_info(file, info);
    MPI_Info_free(&info);
    MPI_File_get_info(file, &info);
    MPI_Info_get_string(info, "cb_buffer_size", &(int){sizeof text}, text, &number);
    EXPECT(atoi(text), 2097152);
    MPI_Info_free(&info);

    MPI_Errhandler handler;
    MPI_File_get_errhandler(file, &handler);
    EXPECT(handler == MPI_ERRORS_ARE_FATAL, 1);
    MPI_File_create_errhandler(note_error, &handler);
    MPI_File_set_errhandler(file, handler);
    MPI_Errhandler_free(&handler);
    MPI_File_call_errhandler(file, MPI_ERR_IO);
    EXPECT(handled, MPI_ERR_IO);
    MPI_File_read_at(file, 0, got, -1, MPI_INT, &status);
    EXPECT(handled, MPI_ERR_COUNT);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    begin();
    FAILS(MPI_File_open(WORLD, "data", MPI_MODE_RDONLY, MPI_INFO_NULL, &file), MPI_ERR_NO_SUCH_FILE);
    FAILS(MPI_File_open(WORLD, "data", MPI_MODE_RDONLY | MPI_MODE_CREATE, MPI_INFO_NULL, &file), MPI_ERR_AMODE);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, "ufs:data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    own_pointers_and_offsets();
    shared_pointer();
    sizes_and_representations();
    properties();
    MPI_Offset length = (settle(), ask(MPI_File_get_size));
    MPI_File_close(&file);
    EXPECT(file == MPI_FILE_NULL, 1);

    MPI_File_open(WORLD, "data", MPI_MODE_WRONLY | MPI_MODE_APPEND, MPI_INFO_NULL, &file);
    EXPECT(ask(MPI_File_get_position), length);
    EXPECT(ask(MPI_File_get_position_shared), length);
    MPI_File_close(&file);
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_File_delete("data", MPI_INFO_NULL);
    return end();
}
