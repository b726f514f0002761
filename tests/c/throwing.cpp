// An exception from an operation in a collective reaches the caller. It is run on 2 ranks as PROGRAM FORM N.
#include "require.h"

struct Thrown {};

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    int n = atoi(argv[2]), *data = (int *)allocate(n, sizeof(int));
    bool is_blocking = strcmp(argv[1], "blocking") == 0;
    MPI_Op op;
    MPI_Request request;
    MPI_Init(nullptr, nullptr);
    MPI_Op_create([](void *, void *, int *, MPI_Datatype *) { throw Thrown(); }, 1, &op);
    try {
        if (is_blocking) MPI_Allreduce(MPI_IN_PLACE, data, n, MPI_INT, op, WORLD);
        else MPI_Iallreduce(MPI_IN_PLACE, data, n, MPI_INT, op, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        return 2;
    } catch (Thrown) {
        puts("caught");
    }
    // After a non-blocking one the job has ended, so this fails.
    MPI_Barrier(WORLD);
    return MPI_Finalize();
}
