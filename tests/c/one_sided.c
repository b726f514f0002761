/* What rmpi promises of windows beyond the standard. */
#include <complex.h>
#include <pthread.h>
#include <stddef.h>
#include <unistd.h>

#include "require.h"

enum { N = 100000, FLAVORS = 3, THREADS = 3 };
static long memory[FLAVORS][N];

/* `at` is the displacement of the last rank's memory, in bytes. */
struct window {
    MPI_Win win;
    volatile long *mine;
    MPI_Aint at;
};

static struct window make(int flavor) {
    struct window w = {.mine = memory[flavor]};
    if (flavor == 0) MPI_Win_create(memory[0], sizeof memory[0], 1, MPI_INFO_NULL, WORLD, &w.win);
    if (flavor == 1) MPI_Win_allocate(sizeof memory[0], 1, MPI_INFO_NULL, WORLD, &w.mine, &w.win);
    if (flavor == 2) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &w.win);
        MPI_Win_attach(w.win, memory[2], sizeof memory[2]);
        MPI_Get_address(memory[2], &w.at);
        MPI_Bcast(&w.at, 1, MPI_AINT, world_size() - 1, WORLD);
    }
    return w;
}

/* The target makes no call until the origin has finished. */
static void away(int unused) {
    (void)unused;
    static long sent[N], got[N];
    for (int round = 0; round < 2 * FLAVORS; round++) {
        struct window w = make(round / 2);
        long mark = round + 1, old;
        while (world_rank() == 1 && w.mine[0] != mark)
            if (round % 2) usleep(20000);
        if (world_rank() == 0) {
            sent[N - 1] = mark;
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, w.win);
            MPI_Put(sent, N, MPI_LONG, 1, w.at, N, MPI_LONG, w.win);
            MPI_Win_flush(1, w.win);
            MPI_Get(got, N, MPI_LONG, 1, w.at, N, MPI_LONG, w.win);
            MPI_Win_unlock(1, w.win);
            MPI_Win_lock_all(0, w.win);
            MPI_Fetch_and_op(&mark, &old, MPI_LONG, 1, w.at, MPI_SUM, w.win);
            MPI_Win_unlock_all(w.win);
            REQUIRE(got[N - 1] == mark && old == 0);
        }
        MPI_Win_free(&w.win);
    }
}

static void mistakes(int unused) {
    (void)unused;
    long two[2] = {7, 7};
    int last = world_size() - 1;
    for (int flavor = 0; flavor < FLAVORS; flavor++) {
        struct window w = make(flavor);
        MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
        REQUIRE(MPI_Put(two, 2, MPI_LONG, last, w.at, 2, MPI_LONG, w.win) == MPI_ERR_RMA_SYNC);
        REQUIRE(MPI_Win_unlock(last, w.win) == MPI_ERR_RMA_SYNC && MPI_Win_wait(w.win) == MPI_ERR_RMA_SYNC);
        REQUIRE(MPI_Win_lock(0, last, 0, w.win) == MPI_ERR_LOCKTYPE && MPI_Win_fence(1, w.win) == MPI_ERR_ASSERT);
        MPI_Win_lock(MPI_LOCK_SHARED, last, 0, w.win);
        REQUIRE(MPI_Win_lock(MPI_LOCK_SHARED, last, 0, w.win) == MPI_ERR_RMA_SYNC);
        REQUIRE(MPI_Win_free(&w.win) == MPI_ERR_RMA_SYNC);
        REQUIRE(MPI_Put(two, 2, MPI_LONG, 0, w.at, 2, MPI_LONG, w.win) == MPI_ERR_RMA_SYNC);
        REQUIRE(MPI_Put(two, 2, MPI_LONG, last, w.at + 8 * (N - 1), 2, MPI_LONG, w.win) == MPI_ERR_RMA_RANGE);
        REQUIRE(MPI_Get(two, 2, MPI_LONG, last, w.at - 8, 2, MPI_LONG, w.win) == MPI_ERR_RMA_RANGE);
        REQUIRE(MPI_Get(two, 2, MPI_LONG, last, INTPTR_MAX, 2, MPI_LONG, w.win) == MPI_ERR_RMA_RANGE);
        REQUIRE(MPI_Put(two, 2, MPI_LONG, last, w.at, 1, MPI_LONG, w.win) == MPI_ERR_TRUNCATE);
        REQUIRE(MPI_Accumulate(two, 1, MPI_DOUBLE, last, w.at, 1, MPI_LONG, MPI_SUM, w.win) == MPI_ERR_TYPE);
        REQUIRE(MPI_Accumulate(two, 1, MPI_DOUBLE, last, w.at, 1, MPI_DOUBLE, MPI_BAND, w.win) == MPI_ERR_OP);
        REQUIRE(MPI_Win_unlock(last, w.win) == MPI_SUCCESS);
        MPI_Win_fence(0, w.win);
        REQUIRE(w.mine[0] == 0 && w.mine[N - 1] == 0 && two[1] == 7);
        MPI_Win_free(&w.win);
    }
}

static struct window shared;

static void *add_ones(void *count) {
    long one = 1, old, before = -1, *got = allocate(N, sizeof(long));
    for (int i = 0; i < *(int *)count; i++, before = old) {
        MPI_Fetch_and_op(&one, &old, MPI_LONG, world_size() - 1, shared.at, MPI_SUM, shared.win);
        /* A long get waits for room, while the other threads flush. */
        got[N - 2] = i % 10 == 0;
        if (got[N - 2]) MPI_Get(got, N - 1, MPI_LONG, world_size() - 1, shared.at + 8, N - 1, MPI_LONG, shared.win);
        MPI_Win_flush_all(shared.win);
        REQUIRE(old > before && got[N - 2] == 0);
    }
    return NULL;
}

static void threads(int n) {
    for (int flavor = 0; flavor < FLAVORS; flavor++) {
        pthread_t all[THREADS];
        shared = make(flavor);
        MPI_Win_lock_all(0, shared.win);
        for (int i = 0; i < THREADS; i++) pthread_create(all + i, NULL, add_ones, &n);
        for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
        MPI_Win_unlock_all(shared.win);
        MPI_Win_fence(0, shared.win);
        REQUIRE(world_rank() < world_size() - 1 || shared.mine[0] == n * THREADS * world_size());
        MPI_Win_free(&shared.win);
    }
}

/* The type of a get may be freed before its data has come. */
static void freed_types(int n) {
    long *got = allocate(2 * n, sizeof(long));
    MPI_Datatype type;
    struct window w = make(0);
    for (int i = 0; i < N; i++) w.mine[i] = i;
    MPI_Win_fence(0, w.win);
    for (int stride = 2; stride > 0; stride--) {
        MPI_Type_vector(n / stride, 1, 2, MPI_LONG, &type);
        MPI_Type_commit(&type);
        MPI_Get(got + stride - 1, 1, type, 0, 0, n / stride, MPI_LONG, w.win);
        MPI_Type_free(&type);
    }
    MPI_Win_fence(0, w.win);
    REQUIRE(got[2 * n - 2] == n - 1 && got[n - 1] == n / 2 - 1 && got[n + 1] == 0);
    MPI_Win_free(&w.win);
}

/* Types with gaps, and those that only C has arithmetic for. */
static void pairs(int unused) {
    (void)unused;
    static struct all {
        struct { short value; int index; } narrow[2];
        struct { long double value; int index; } wide[2];
        double complex sum[100];
    } mine, sent;
    int rank = world_rank(), size = world_size();
    sent.narrow[1].value = sent.wide[1].value = rank + 1;
    sent.narrow[1].index = sent.wide[1].index = -rank;
    sent.sum[99] = 1 + 2 * I;
    MPI_Win win;
    MPI_Win_create(&mine, sizeof mine, 1, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
#define ACCUMULATE(field, type, op) \
    MPI_Accumulate(sent.field, LENGTH(sent.field), type, 0, offsetof(struct all, field), LENGTH(sent.field), type, op, win)
    ACCUMULATE(narrow, MPI_SHORT_INT, MPI_MAXLOC);
    ACCUMULATE(wide, MPI_LONG_DOUBLE_INT, MPI_MAXLOC);
    ACCUMULATE(sum, MPI_C_DOUBLE_COMPLEX, MPI_SUM);
    MPI_Win_fence(0, win);
    REQUIRE(rank > 0 || (mine.narrow[1].index == 1 - size && mine.wide[1].value == size && cimag(mine.sum[99]) == 2 * size));
    MPI_Win_free(&win);
}

int main(int argc, char **argv) {
    static const struct test tests[] = {{"away", away}, {"mistakes", mistakes}, {"freed_types", freed_types}, {"pairs", pairs}};
    if (argc < 3 || strcmp(argv[1], "threads") != 0) return run_named(tests, LENGTH(tests), argc, argv);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &(int){0});
    threads(atoi(argv[2]));
    return MPI_Finalize();
}
