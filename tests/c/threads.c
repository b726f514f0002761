/* Threads at each level. It is run as PROGRAM TEST ROUNDS. */
#include <pthread.h>
#include <stdatomic.h>

#include "require.h"

enum { THREADS = 4, LONG = 50000 };

static int rounds, next, previous;
static MPI_Comm comms[THREADS];
static MPI_Request shared_request;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static atomic_int is_over;

static void in_threads(int count, void *(*body)(void *), void (*meanwhile)(void)) {
    pthread_t threads[THREADS];
    for (long i = 0; i < count; i++) pthread_create(&threads[i], NULL, body, (void *)i);
    if (meanwhile) meanwhile();
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static void add(void *left, void *right, int *count, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    REQUIRE(bytes == sizeof(int));
    for (int i = 0; i < *count; i++) ((int *)right)[i] += ((int *)left)[i];
}

/* Each thread makes and frees its own objects, and all take messages from one queue. */
static void *mix(void *index) {
    int *out = allocate(LONG, sizeof(int)), *in = allocate(LONG, sizeof(int));
    for (int round = 0; round < rounds; round++) {
        int count = round % 8 ? 1 : LONG, sum = 1, done;
        MPI_Request requests[2];
        MPI_Datatype type;
        MPI_Message message;
        MPI_Status status;
        MPI_Comm comm;
        MPI_Op op;
        MPI_Comm_dup(comms[(long)index], &comm);
        MPI_Type_vector(count, 1, 1, MPI_INT, &type);
        MPI_Type_commit(&type);
        MPI_Op_create(add, 1, &op);
        out[count - 1] = count;
        MPI_Isend(out, 1, type, next, 0, WORLD, &requests[0]);
        MPI_Type_free(&type);
        MPI_Mprobe(previous, 0, WORLD, &message, &status);
        MPI_Get_count(&status, MPI_INT, &count);
        MPI_Mrecv(in, count, MPI_INT, &message, &status);
        REQUIRE(in[count - 1] == count);
        MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, op, comm, &requests[1]);
        for (int i = 0; i < 2; i++) MPI_Waitany(2, requests, &done, &status);
        REQUIRE(sum == world_size());
        MPI_Op_free(&op);
        MPI_Comm_free(&comm);
    }
    return NULL;
}

static void *cancel(void *unused) {
    MPI_Request copy = shared_request;
    MPI_Barrier(WORLD);
    MPI_Cancel(&copy);
    return unused;
}

static void *complete(void *unused) {
    MPI_Barrier(WORLD);
    MPI_Grequest_complete(shared_request);
    return unused;
}

static void wait_for_other_thread(void) {
    MPI_Request copy = shared_request;
    MPI_Wait(&copy, MPI_STATUS_IGNORE);
    REQUIRE(copy == MPI_REQUEST_NULL);
}

static void multiple(void) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &comms[i]);
    in_threads(THREADS, mix, NULL);
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &shared_request);
    in_threads(1, cancel, wait_for_other_thread);
    MPI_Grequest_start(NULL, NULL, NULL, NULL, &shared_request);
    in_threads(1, complete, wait_for_other_thread);
}

static void *take_turns(void *unused) {
    for (int round = 0; round < rounds; round++) {
        int sum = 1;
        pthread_mutex_lock(&turn);
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
        pthread_mutex_unlock(&turn);
        REQUIRE(sum == world_size());
    }
    return unused;
}

static void *ask_rank(void *unused) {
    int rank, is_main;
    MPI_Is_thread_main(&is_main);
    REQUIRE(!is_main);
    while (!is_over) REQUIRE(MPI_Comm_rank(comms[0], &rank) == MPI_SUCCESS && rank == world_rank());
    return unused;
}

static void make_communicators(void) {
    MPI_Comm *made = allocate(rounds, sizeof *made);
    for (int i = 0; i < rounds; i++) MPI_Comm_dup(comms[0], &made[i]);
    for (int i = 0; i < rounds; i++) MPI_Comm_free(&made[i]);
    is_over = 1;
}

static void *give_up(void *unused) {
    if (world_rank() == 1) MPI_Abort(WORLD, 42);
    return unused;
}

static void poll_for_ever(void) {
    for (int flag = 0; !flag;) MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &flag, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    const char *test = argv[1];
    int level = strstr(test, "multiple") ? MPI_THREAD_MULTIPLE : strstr(test, "serialized") ? MPI_THREAD_SERIALIZED : 0;
    int provided;
    rounds = atoi(argv[2]);
    MPI_Init_thread(NULL, NULL, level, &provided);
    REQUIRE(provided == level);
    next = (world_rank() + 1) % world_size();
    previous = (world_rank() + world_size() - 1) % world_size();
    MPI_Comm_dup(WORLD, &comms[0]);
    if (strstr(test, "abort")) in_threads(1, give_up, poll_for_ever);
    else if (level == MPI_THREAD_MULTIPLE) multiple();
    else if (level == MPI_THREAD_SERIALIZED) in_threads(THREADS, take_turns, NULL);
    else in_threads(1, ask_rank, make_communicators);
    return MPI_Finalize();
}
