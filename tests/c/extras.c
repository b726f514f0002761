/* What MPICH's library of the same ABI lacks or does in another way, and what takes too much memory for every rank. */
#include <sys/resource.h>

#include "require.h"

#define COMES_BACK(kind, handle) REQUIRE(MPI_##kind##_f2c(MPI_##kind##_c2f(handle)) == handle)

static void fortran(int unused) {
    MPI_Status status = {1, 2, 3, {0}}, back;
    MPI_Fint ints[MPI_F_STATUS_SIZE];
    MPI_Info info;
    MPI_Comm comm;
    int truth, falsehood, flag = unused, length;
    MPI_Comm_dup(WORLD, &comm);
    COMES_BACK(Comm, comm);
    COMES_BACK(Errhandler, MPI_ERRORS_RETURN);
    COMES_BACK(File, MPI_FILE_NULL);
    COMES_BACK(Group, MPI_GROUP_EMPTY);
    COMES_BACK(Info, MPI_INFO_ENV);
    COMES_BACK(Message, MPI_MESSAGE_NULL);
    COMES_BACK(Op, MPI_SUM);
    COMES_BACK(Request, MPI_REQUEST_NULL);
    COMES_BACK(Session, MPI_SESSION_NULL);
    COMES_BACK(Type, MPI_INT);
    COMES_BACK(Win, MPI_WIN_NULL);
    MPI_Status_c2f(&status, ints);
    MPI_Status_f2c(ints, &back);
    REQUIRE(ints[MPI_F_TAG] == 2 && back.MPI_ERROR == 3);
    MPI_Abi_get_fortran_info(&info);
    MPI_Info_get_valuelen(info, "mpi_integer_size", &length, &flag);
    REQUIRE(flag);
    MPI_Abi_get_fortran_booleans(sizeof truth, &truth, &falsehood, &flag);
    REQUIRE(flag && truth == 1 && falsehood == 0);
    MPI_Comm_set_errhandler(SELF, MPI_ERRORS_RETURN);
    REQUIRE(MPI_Abi_set_fortran_info(info) == MPI_ERR_ABI);
    REQUIRE(MPI_Abi_set_fortran_booleans(sizeof truth, &truth, &falsehood) == MPI_ERR_ABI);
}

static void external(int unused) {
    long double third = -1.0L / 3, back;
    long large = 1L << 40;
    unsigned char packed[16];
    MPI_Aint position = unused;
    MPI_Pack_external("external32", &third, 1, MPI_LONG_DOUBLE, packed, 16, &position);
    REQUIRE(memcmp(packed, "\xbf\xfd\x55\x55\x55\x55", 6) == 0);
    position = 0;
    MPI_Unpack_external("external32", packed, 16, &position, &back, 1, MPI_LONG_DOUBLE);
    REQUIRE(back == third);
    struct { short value; int index; } pairs[2] = {{0x102, 3}, {4, -5}}, again[2];
    position = 0;
    MPI_Pack_external("external32", pairs, 2, MPI_SHORT_INT, packed, 16, &position);
    REQUIRE(position == 12 && memcmp(packed, "\1\2\0\0\0\3\0\4\xff\xff\xff\xfb", 12) == 0);
    position = 0;
    MPI_Unpack_external("external32", packed, 16, &position, again, 2, MPI_SHORT_INT);
    REQUIRE(again[1].value == 4 && again[1].index == -5);
    position = 0;
    MPI_Comm_set_errhandler(SELF, MPI_ERRORS_RETURN);
    REQUIRE(MPI_Pack_external("external32", &large, 1, MPI_LONG, packed, 16, &position) == MPI_ERR_CONVERSION);
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

static void long_vector(int n) {
    MPI_Datatype type;
    MPI_Count bytes;
    long before = peak_kib();
    MPI_Type_vector(n, 1, 2, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    MPI_Type_size_c(type, &bytes);
    REQUIRE(bytes == 8LL * n && peak_kib() - before < 1024);
}

/* A collective makes no copy of a derived type's data. */
static void wide_table(int n) {
    double *table = allocate(2 * n, sizeof(double));
    for (int i = 0; i < 2 * n; i++) table[i] = world_rank() + 1;
    MPI_Datatype type;
    MPI_Type_vector(n, 1, 2, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    long before = peak_kib();
    MPI_Bcast(table, 1, type, 1, WORLD);
    REQUIRE(table[2 * n - 2] == 2 && table[2 * n - 1] == world_rank() + 1 && peak_kib() - before < n / 1024 * 2);
}

static void deep_type(int n) {
    MPI_Datatype type = MPI_INT, outer;
    for (int i = 0; i < n; i++) {
        MPI_Datatype types[2] = {type, MPI_CHAR};
        MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){2, 0}, types, &outer);
        if (i > 0) MPI_Type_free(&type);
        type = outer;
    }
    MPI_Status status;
    int elements;
    MPI_Status_set_elements(&status, type, 1);
    MPI_Get_elements(&status, type, &elements);
    REQUIRE(elements == 1 && MPI_Type_free(&type) == MPI_SUCCESS);
}

/* More elements than an int can count. */
static void large_count(int beyond) {
    MPI_Count count = (1LL << 31) + beyond, received;
    MPI_Status status;
    int small;
    char *buffer = allocate(count, 1);
    if (world_rank() == 0) {
        buffer[count - 1] = 7;
        MPI_Send_c(buffer, count, MPI_CHAR, 1, 0, WORLD);
        return;
    }
    MPI_Recv_c(buffer, count, MPI_CHAR, 0, 0, WORLD, &status);
    MPI_Get_count_c(&status, MPI_CHAR, &received);
    MPI_Get_count(&status, MPI_CHAR, &small);
    REQUIRE(buffer[count - 1] == 7 && received == count && small == MPI_UNDEFINED);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    REQUIRE(MPI_Send_c(buffer, INT64_MAX, MPI_INT, 0, 0, WORLD) == MPI_ERR_COUNT);
}

int main(int argc, char **argv) {
    static const struct test tests[] = {
        {"fortran", fortran}, {"external", external}, {"long_vector", long_vector}, {"deep_type", deep_type},
        {"large_count", large_count}, {"wide_table", wide_table},
    };
    return run_named(tests, LENGTH(tests), argc, argv);
}
