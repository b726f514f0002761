// MPICH's C++ bindings, which MPI 3 removed. They reach into the library to have their callbacks called.
#include <mpi.h>
#include <cstdio>

static void add(const void *in, void *inout, int, const MPI::Datatype &type) {
    if (type == MPI::INT) *(int *)inout += *(const int *)in;
}

static int handled;
static void handle(MPI::Comm &comm, int *code, ...) { handled = comm == MPI::COMM_WORLD && *code == MPI::ERR_OTHER; }

int main() {
    MPI::Init();
    MPI::Op op;
    op.Init(add, true);
    int one = 1, sum = 0, thrown = 0;
    MPI::COMM_WORLD.Allreduce(&one, &sum, 1, MPI::INT, op);
    MPI::COMM_WORLD.Set_errhandler(MPI::Comm::Create_errhandler(handle));
    MPI::COMM_WORLD.Call_errhandler(MPI::ERR_OTHER);
    MPI::COMM_WORLD.Set_errhandler(MPI::ERRORS_THROW_EXCEPTIONS);
    try {
        MPI::COMM_WORLD.Send(&one, 1, MPI::INT, 99, 0);
    } catch (MPI::Exception &exception) {
        thrown = exception.Get_error_class() == MPI::ERR_RANK;
    }
    std::printf("%d %d %d\n", sum, handled, thrown);
    MPI::Finalize();
}
