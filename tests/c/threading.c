/* What a program's threads, its children and rmpi's own thread do to each other. It is run as PROGRAM TEST N. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "require.h"

#define IGNORE MPI_STATUS_IGNORE

static int me;
static atomic_int is_over;

static pthread_t spawn(void *(*body)(void *), long argument) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, body, (void *)argument) == 0);
    return thread;
}

static void *probe_now_and_then(void *unused) {
    for (int found; !is_over; usleep(50)) MPI_Iprobe(0, 9, SELF, &found, IGNORE);
    return unused;
}

static void *receive_tag(void *tag) {
    MPI_Recv(NULL, 0, MPI_INT, 1, (int)(long)tag, WORLD, IGNORE);
    return NULL;
}

/* The threads whose names start with "rmpi-", and how often they have left a core. */
static int own_threads(long *switches) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    *switches = 0;
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], line[200];
        snprintf(path, sizeof path, "/proc/self/task/%s/status", task->d_name);
        FILE *status = task->d_name[0] == '.' ? NULL : fopen(path, "r");
        if (!status) continue;
        int is_own = fgets(line, sizeof line, status) && strstr(line, "rmpi-");
        while (is_own && fgets(line, sizeof line, status))
            if (strstr(line, "ctxt_switches:")) *switches += atol(strchr(line, ':') + 1);
        count += is_own;
        fclose(status);
    }
    closedir(tasks);
    return count;
}

/* There are at most |n| threads of rmpi's, which end with the rank. Unless n < 0, they come to rest while it computes. */
static void thread_count(int n) {
    long before, after;
    int *data = allocate(1 << 18, sizeof(int));
    MPI_Allreduce(MPI_IN_PLACE, data, 1 << 18, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(own_threads(&before) <= abs(n));
    for (int tries = 0; usleep(400000), own_threads(&after), n >= 0 && after != before; before = after)
        REQUIRE(++tries < 20);
    MPI_Finalize();
    /* A thread that has been joined may stay listed for a moment. */
    for (int tries = 0; own_threads(&after) > 0; usleep(10000)) REQUIRE(++tries < 500);
    exit(0);
}

/* Sums that round up in their callers' mode do so although another thread polls. */
static void same_bits(int n) {
    enum { N = 8192 };
    static double in[N], out[N];
    pthread_t listener = spawn(probe_now_and_then, 0);
    for (int i = 0; i < N; i++) in[i] = me ? 1e-30 : 1;
    fesetround(FE_UPWARD);
    for (int call = 0; call < n; call++) {
        MPI_Request request;
        if (call % 2) {
            MPI_Iallreduce(in, out, N, MPI_DOUBLE, MPI_SUM, WORLD, &request);
            usleep(call % 200);
            MPI_Wait(&request, IGNORE);
        } else {
            MPI_Allreduce(in, out, N, MPI_DOUBLE, MPI_SUM, WORLD);
        }
        for (int i = 0; i < N; i++) REQUIRE(out[i] > 1);
    }
    is_over = 1;
    pthread_join(listener, NULL);
}

static pthread_t caller;
static atomic_int is_blocking;

static void add(void *left, void *right, int *count, MPI_Datatype *type) {
    char name[16];
    pthread_getname_np(pthread_self(), name, sizeof name);
    REQUIRE(type && strncmp(name, "rmpi-", 5) != 0);
    REQUIRE(!is_blocking || pthread_equal(pthread_self(), caller));
    for (int i = 0; i < *count; i++) ((int *)right)[i] += ((int *)left)[i];
}

/* An operation in C runs in the thread of its blocking call, and never in one of rmpi's. */
static void operation_thread(int n) {
    enum { N = 1 << 16 };
    static int in[N], out[N];
    MPI_Op op;
    MPI_Op_create(add, 1, &op);
    caller = pthread_self();
    pthread_t listener = spawn(probe_now_and_then, 0);
    in[N - 1] = 1;
    for (int call = 0; call < n; call++) {
        MPI_Request request = MPI_REQUEST_NULL;
        is_blocking = call % 2;
        if (is_blocking) MPI_Allreduce(in, out, N, MPI_INT, op, WORLD);
        else MPI_Iallreduce(in, out, N, MPI_INT, op, WORLD, &request), usleep(2000);
        MPI_Wait(&request, IGNORE);
        REQUIRE(out[N - 1] == 2);
        is_over = call > n / 2;
    }
    pthread_join(listener, NULL);
}

/* Prints the context switches of a round trip beside n threads whose receives nothing matches. */
static void idle_threads(int n) {
    enum { TRIPS = 100 };
    pthread_t *threads = allocate(n, sizeof *threads);
    struct rusage before, after;
    for (long i = 0; me == 0 && i < n; i++) threads[i] = spawn(receive_tag, i + 1);
    usleep(500000);
    MPI_Barrier(WORLD);
    getrusage(RUSAGE_SELF, &before);
    for (int i = 0; i < 2 * TRIPS; i++) {
        if (i % 2 != me) MPI_Recv(NULL, 0, MPI_INT, !me, 0, WORLD, IGNORE);
        else usleep(me * 2000), MPI_Send(NULL, 0, MPI_INT, !me, 0, WORLD);
    }
    getrusage(RUSAGE_SELF, &after);
    if (me == 0) printf("%ld\n", (after.ru_nvcsw - before.ru_nvcsw) / TRIPS);
    for (int i = 0; i < n; i++) me ? MPI_Send(NULL, 0, MPI_INT, 0, i + 1, WORLD) : pthread_join(threads[i], NULL);
}

/* Rank 0 makes no call after its buffered send of n bytes, until rank 1 has made the file that says it has them. */
static void buffered_send(int n) {
    char *data = allocate(n, 1);
    unlink("arrived");
    MPI_Buffer_attach(allocate(2, n), 2 * n);
    MPI_Barrier(WORLD);
    if (me == 0) {
        MPI_Bsend(data, n, MPI_CHAR, 1, 0, WORLD);
        while (access("arrived", F_OK) != 0) usleep(1000);
    } else {
        usleep(100000);
        MPI_Recv(data, n, MPI_CHAR, 0, 0, WORLD, IGNORE);
        fclose(fopen("arrived", "w"));
    }
}

/* Sends of n ints that nothing matches are withdrawn, and one that has matched is not. */
static void cancel_send(int n) {
    enum { SENDS = 300 };
    int *data = allocate(n, sizeof(int)), flag;
    MPI_Request requests[SENDS];
    MPI_Status statuses[SENDS];
    if (me == 0) {
        for (int i = 0; i < SENDS; i++) MPI_Issend(data, n, MPI_INT, 1, i, WORLD, &requests[i]);
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, IGNORE);
        for (int i = 0; i < SENDS; i++) MPI_Cancel(&requests[i]);
        MPI_Waitall(SENDS, requests, statuses);
        for (int i = 0; i < SENDS; i++) {
            MPI_Test_cancelled(&statuses[i], &flag);
            REQUIRE(flag == (i > 0));
        }
    } else {
        MPI_Recv(data, n, MPI_INT, 0, 0, WORLD, IGNORE);
        MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    }
    MPI_Barrier(WORLD);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, IGNORE);
    REQUIRE(!flag);
}

static void finalize_at_exit(void) { MPI_Finalize(); }

static int status_of_child(void (*body)(void)) {
    int status;
    if (fork() == 0) body(), exit(0);
    wait(&status);
    return WEXITSTATUS(status);
}

static void do_nothing(void) {}
static void call_barrier(void) { MPI_Barrier(WORLD); }
static void hear_of_error(void) { REQUIRE(MPI_Send(NULL, 0, MPI_INT, 0, 0, SELF) != MPI_SUCCESS); }

/* A child's exit handler does nothing, its other calls fail, and its parent goes on. */
static void forked_child(int n) {
    atexit(finalize_at_exit);
    MPI_Comm_set_errhandler(SELF, MPI_ERRORS_RETURN);
    REQUIRE(status_of_child(do_nothing) == 0 && status_of_child(hear_of_error) == 0);
    REQUIRE(status_of_child(call_barrier) == 1);
    int *data = allocate(n, sizeof(int));
    data[n - 1] = 1;
    MPI_Allreduce(MPI_IN_PLACE, data, n, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(data[n - 1] == world_size());
    exit(0);
}

static sem_t work;

static void *send_when_woken(void *unused) {
    while (sem_wait(&work) != 0) {}
    MPI_Send(NULL, 0, MPI_INT, !me, 0, WORLD);
    return unused;
}

static void *wake_later(void *seconds) {
    sleep((long)seconds);
    sem_post(&work);
    return NULL;
}

static void wake_now(int signal) { sem_post(&work), (void)signal; }

/* Each rank waits for a thread of the other. With n = 0 nothing wakes that, with 1 a thread, and with 2 a signal. */
static void sleeping_thread(int n) {
    sem_init(&work, 0, 0);
    pthread_t sender = spawn(send_when_woken, 0);
    if (n == 1) pthread_detach(spawn(wake_later, 3));
    if (n == 2) signal(SIGALRM, wake_now), alarm(3);
    MPI_Recv(NULL, 0, MPI_INT, !me, 0, WORLD, IGNORE);
    pthread_join(sender, NULL);
}

/* Rank 0 joins a thread that is blocked, while rank 1 finalizes. */
static void joins_blocked_thread(int tag) {
    if (me == 0) pthread_join(spawn(receive_tag, tag), NULL);
}

static void *crash_later(void *address) {
    usleep(700000);
    return *(void *volatile *)address;
}

static void crash_beside_call(int n) {
    if (me == 0) spawn(crash_later, n), receive_tag(0);
    else pause();
}

/* Rank 1 polls both for rank 0, which computes for n seconds, and for rank 2, which waits for rank 1. */
static void two_polls(int n) {
    MPI_Request request;
    if (me == 0) sleep(n), MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    if (me == 2) receive_tag(0), MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    if (me != 1) return;
    MPI_Irecv(NULL, 0, MPI_INT, 2, 0, WORLD, &request);
    for (int found = 0, is_done; !found;) MPI_Iprobe(0, 0, WORLD, &found, IGNORE), MPI_Test(&request, &is_done, IGNORE);
    MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, IGNORE);
    MPI_Send(NULL, 0, MPI_INT, 2, 0, WORLD);
    MPI_Wait(&request, IGNORE);
}

/* While the others finalize, rank 0 sleeps for n seconds, or computes for -n. */
static void late_for_finalize(int n) {
    if (me == 0 && n > 0) sleep(n);
    for (double start = MPI_Wtime(); me == 0 && MPI_Wtime() - start < -n;) {}
}

/* A receive that takes a second, while another thread makes short calls. */
static void long_receive(int tag) {
    if (me == 1) sleep(1), MPI_Send(NULL, 0, MPI_INT, 0, tag, WORLD);
    if (me == 1) return;
    pthread_t listener = spawn(probe_now_and_then, 0);
    receive_tag((void *)(long)tag);
    is_over = 1;
    pthread_join(listener, NULL);
}

static long resident_mib(void) {
    long pages = 0;
    FILE *statm = fopen("/proc/self/statm", "r");
    REQUIRE(fscanf(statm, "%*d %ld", &pages) == 1);
    fclose(statm);
    return pages * sysconf(_SC_PAGESIZE) >> 20;
}

/* Prints the MiB that a burst of n receives and n synchronous sends has left behind. */
static void burst(int n) {
    MPI_Request *requests = allocate(2 * n, sizeof *requests);
    memset(requests, 1, 2 * n * sizeof *requests);
    long before = resident_mib();
    for (int i = 0; i < n; i++) MPI_Irecv(NULL, 0, MPI_INT, 0, 0, SELF, &requests[i]);
    for (int i = 0; i < n; i++) MPI_Issend(NULL, 0, MPI_INT, 0, 0, SELF, &requests[n + i]);
    MPI_Waitall(2 * n, requests, MPI_STATUSES_IGNORE);
    printf("%ld\n", labs(resident_mib() - before));
}

/* A freed receive is too short for its message. */
static void freed_receive(int n) {
    static int data[2];
    MPI_Request request;
    MPI_Irecv(data, 1, MPI_INT, me, n, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Send(data, 2, MPI_INT, me, n, WORLD);
}

#define TEST(name) {#name, name}

int main(int argc, char **argv) {
    static const struct test tests[] = {
        TEST(thread_count),      TEST(same_bits),       TEST(operation_thread),     TEST(idle_threads),
        TEST(buffered_send),     TEST(cancel_send),     TEST(forked_child),         TEST(sleeping_thread),
        TEST(crash_beside_call), TEST(two_polls),       TEST(joins_blocked_thread), TEST(late_for_finalize),
        TEST(long_receive),      TEST(burst),           TEST(freed_receive),
    };
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    me = world_rank();
    for (int i = 0; argc == 3 && i < LENGTH(tests); i++)
        if (strcmp(tests[i].name, argv[1]) == 0) return tests[i].run(atoi(argv[2])), MPI_Finalize();
    return 2;
}
