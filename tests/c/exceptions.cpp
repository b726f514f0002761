// An exception from each kind of callback reaches the caller, and the library works afterwards.
// The argument is "single" or "multiple", for the thread level.
#include <initializer_list>
#include <thread>

#include "require.h"

struct Thrown {};
static bool throws = true;
static int deleted;

#define THROWS(call)                  \
    try {                             \
        call;                         \
        REQUIRE(!"returns: " #call);  \
    } catch (Thrown) {                \
    }

static int maybe_throw() {
    if (throws) throw Thrown();
    return MPI_SUCCESS;
}

static void on_error(MPI_Comm *, int *, ...) { maybe_throw(); }

static void error_handler() {
    MPI_Errhandler handler;
    MPI_Comm comm;
    MPI_Request request;
    int two[2] = {0}, one;
    MPI_Comm_create_errhandler(on_error, &handler);
    MPI_Comm_dup(SELF, &comm);
    MPI_Comm_set_errhandler(comm, handler);
    THROWS(MPI_Send(two, 1, MPI_INT, 7, 0, comm));
    THROWS(MPI_Comm_call_errhandler(comm, MPI_ERR_OTHER));
    THROWS(MPI_Comm_rank(comm, nullptr));
    MPI_Irecv(&one, 1, MPI_INT, 0, 0, comm, &request);
    MPI_Send(two, 2, MPI_INT, 0, 0, comm);
    THROWS(MPI_Wait(&request, MPI_STATUS_IGNORE));
    REQUIRE(request == MPI_REQUEST_NULL);
    MPI_Comm_free(&comm);
}

// A callback that throws counts as one that has failed.
static void attributes() {
    int plain, throwing, flag;
    void *value;
    MPI_Comm comm, copy;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, [](MPI_Comm, int, void *, void *) { return deleted++, 0; }, &plain, nullptr);
    MPI_Comm_create_keyval([](MPI_Comm, int, void *, void *, void *, int *) { return maybe_throw(); },
                           [](MPI_Comm, int, void *, void *) { return maybe_throw(); }, &throwing, nullptr);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_attr(comm, plain, nullptr);
    MPI_Comm_set_attr(comm, throwing, &flag);
    THROWS(MPI_Comm_dup(comm, &copy));
    REQUIRE(copy == MPI_COMM_NULL && deleted == 1);
    THROWS(MPI_Comm_free(&comm));
    MPI_Comm_get_attr(comm, throwing, &value, &flag);
    REQUIRE(flag && value == &flag);
    throws = false;
    MPI_Comm_free(&comm);
    throws = true;
    REQUIRE(deleted == 2);
}

static void generalized_request() {
    MPI_Request request;
    MPI_Grequest_start([](void *, MPI_Status *) { return maybe_throw(); }, [](void *) -> int { throw Thrown(); },
                       [](void *, int) { return maybe_throw(); }, nullptr, &request);
    THROWS(MPI_Cancel(&request));
    MPI_Grequest_complete(request);
    THROWS(MPI_Wait(&request, MPI_STATUS_IGNORE));
    REQUIRE(request != MPI_REQUEST_NULL);
    throws = false;
    THROWS(MPI_Wait(&request, MPI_STATUS_IGNORE));
    throws = true;
    REQUIRE(request == MPI_REQUEST_NULL);
}

static void local_operation() {
    MPI_Op op;
    int in = 1, out = 2;
    MPI_Op_create([](void *, void *, int *, MPI_Datatype *) { maybe_throw(); }, 1, &op);
    THROWS(MPI_Reduce_local(&in, &out, 1, MPI_INT, op));
    MPI_Op_free(&op);
}

static void count_ranks() {
    int ranks = 1;
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(ranks == world_size());
}

int main(int argc, char **argv) {
    int level;
    REQUIRE(argc == 2);
    MPI_Init_thread(nullptr, nullptr, strcmp(argv[1], "multiple") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &level);
    for (auto test : {error_handler, attributes, generalized_request, local_operation}) {
        test();
        count_ranks();
        if (level == MPI_THREAD_MULTIPLE) std::thread(count_ranks).join();
    }
    return MPI_Finalize();
}
