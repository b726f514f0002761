/* Every function on windows, on each flavor of window. */
#include "check.h"

enum { N = 3000 };
static int deleted, handled;

static int count_deletion(MPI_Win win, int key, void *value, void *state) {
    (void)win, (void)key, (void)value, (void)state;
    deleted++;
    return MPI_SUCCESS;
}

static void note_error(MPI_Win *win, int *code, ...) {
    (void)win;
    handled = class_of(*code);
}

/* `at[r]` is the displacement of rank r's first int, and `step` that from one int to the next. */
struct window {
    MPI_Win win;
    int *mine;
    MPI_Aint at[MAX_RANKS], step;
};

static void fences(struct window w) {
    static int sent[N], got[N];
    MPI_Datatype every_other;
    MPI_Type_vector(N / 2, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    for (int i = 0; i < N; i++) sent[i] = 10000 * rank + i;
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w.win);
    MPI_Put(sent, N, MPI_INT, next, w.at[next], N, MPI_INT, w.win);
    MPI_Put(sent, N, MPI_INT, MPI_PROC_NULL, 0, N, MPI_INT, w.win);
    MPI_Win_fence(0, w.win);
    EXPECT(w.mine[N - 1], 10000 * previous + N - 1);
    MPI_Get(got, N / 2, MPI_INT, next, w.at[next] + w.step, 1, every_other, w.win);
    MPI_Win_fence(0, w.win);
    EXPECT(got[N / 2 - 1], 10000 * rank + N - 1);
    MPI_Accumulate(sent, 1, every_other, next, w.at[next], 1, every_other, MPI_SUM, w.win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    EXPECT(w.mine[N - 2], 2 * (10000 * previous + N - 2));
    EXPECT(w.mine[N - 1], 10000 * previous + N - 1);
    MPI_Type_free(&every_other);
}

static void posts(struct window w) {
    MPI_Group all, origins, targets;
    MPI_Win_get_group(w.win, &all);
    MPI_Group_incl(all, 1, &previous, &origins);
    MPI_Group_incl(all, 1, &next, &targets);
    for (int round = 0; round < 2; round++) {
        int sent = 100 * round + rank, is_over = 0;
        MPI_Win_post(origins, 0, w.win);
        MPI_Win_start(targets, 0, w.win);
        MPI_Put(&sent, 1, MPI_INT, next, w.at[next], 1, MPI_INT, w.win);
        MPI_Win_complete(w.win);
        if (round == 0) MPI_Win_wait(w.win);
        while (round == 1 && !is_over) MPI_Win_test(w.win, &is_over);
        EXPECT(w.mine[0], 100 * round + previous);
    }
}

static void locks(struct window w) {
    int one = 1, old, value, zero = 0, mark = rank + 1, winners, got[4];
    MPI_Request requests[2];
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, w.win);
    memset(w.mine, 0, N * sizeof(int));
    MPI_Win_unlock(rank, w.win);
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
    MPI_Get(&value, 1, MPI_INT, 0, w.at[0], 1, MPI_INT, w.win);
    MPI_Win_flush_local(0, w.win);
    value++;
    MPI_Put(&value, 1, MPI_INT, 0, w.at[0], 1, MPI_INT, w.win);
    MPI_Win_unlock(0, w.win);
    MPI_Barrier(WORLD);

    MPI_Win_lock_all(0, w.win);
    MPI_Fetch_and_op(&one, &value, MPI_INT, 0, w.at[0] + w.step, MPI_SUM, w.win);
    MPI_Compare_and_swap(&mark, &zero, &old, MPI_INT, 0, w.at[0] + 2 * w.step, w.win);
    MPI_Win_flush(0, w.win);
    MPI_Allreduce(&(int){old == 0}, &winners, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT(winners, 1);
    MPI_Rget(got, 2, MPI_INT, 0, w.at[0], 2, MPI_INT, w.win, requests);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    EXPECT(got[0], size);
    EXPECT(got[1], size);

    /* One origin's accumulates keep their order. */
    MPI_Aint place = w.at[next] + 3 * w.step;
    MPI_Raccumulate(&mark, 1, MPI_INT, next, place, 1, MPI_INT, MPI_REPLACE, w.win, requests);
    MPI_Rget_accumulate(&one, 1, MPI_INT, got, 1, MPI_INT, next, place, 1, MPI_INT, MPI_REPLACE, w.win, requests + 1);
    MPI_Get_accumulate(NULL, 0, MPI_INT, got + 1, 1, MPI_INT, next, place, 1, MPI_INT, MPI_NO_OP, w.win);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Win_flush_local_all(w.win);
    EXPECT(got[0], mark);
    EXPECT(got[1], 1);
    MPI_Rput(&mark, 1, MPI_INT, next, place + w.step, 1, MPI_INT, w.win, requests);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_Win_flush_all(w.win);
    MPI_Barrier(WORLD);
    MPI_Win_sync(w.win);
    EXPECT(w.mine[4], previous + 1);
    MPI_Win_unlock_all(w.win);
    MPI_Barrier(WORLD);
}

static void exercise(struct window w, int flavor) {
    int *found, flag;
    MPI_Win_get_attr(w.win, MPI_WIN_CREATE_FLAVOR, &found, &flag);
    EXPECT(*found, flavor);
    fences(w);
    posts(w);
    locks(w);
    if (flavor == MPI_WIN_FLAVOR_DYNAMIC) MPI_Win_detach(w.win, w.mine);
    MPI_Win_free(&w.win);
    EXPECT(w.win == MPI_WIN_NULL, 1);
}

static void shared_memory(void) {
    MPI_Comm node;
    MPI_Win win;
    MPI_Aint bytes, *size_attribute;
    MPI_Info info;
    MPI_Errhandler made, found;
    disp_t unit;
    int *mine, *first, place, key, flag, length;
    char name[MPI_MAX_OBJECT_NAME];
    void *value;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_set_errhandler(node, MPI_ERRORS_RETURN);
    /* Over TCP alone, no two ranks share memory. */
    while (class_of(MPI_Win_allocate_shared(2 * sizeof(int), sizeof(int), MPI_INFO_NULL, node, &mine, &win)) == MPI_ERR_RMA_SHARED)
        node = MPI_COMM_SELF;
    MPI_Comm_rank(node, &place);
    MPI_Win_shared_query(win, 0, &bytes, &unit, &first);
    EXPECT(mine - first, 2 * place);
    EXPECT(bytes + unit, 3 * sizeof(int));
    *mine = 77;
    MPI_Win_fence(0, win);
    EXPECT(*first, 77);

    MPI_Win_get_attr(win, MPI_WIN_SIZE, &size_attribute, &flag);
    EXPECT(*size_attribute, 2 * sizeof(int));
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, count_deletion, &key, NULL);
    MPI_Win_set_attr(win, key, mine);
    MPI_Win_get_attr(win, key, &value, &flag);
    EXPECT(flag && value == mine, 1);
    MPI_Win_delete_attr(win, key);
    MPI_Win_set_attr(win, key, first);
    MPI_Win_free_keyval(&key);
    MPI_Win_set_name(win, "table");
    MPI_Win_get_name(win, name, &length);
    EXPECT(strcmp(name, "table"), 0);
    MPI_Win_get_info(win, &info);
    MPI_Win_set_info(win, info);
    MPI_Info_free(&info);
    MPI_Win_get_errhandler(win, &found);
    EXPECT(found == MPI_ERRORS_ARE_FATAL, 1);
    MPI_Win_create_errhandler(note_error, &made);
    MPI_Win_set_errhandler(win, made);
    MPI_Win_call_errhandler(win, MPI_ERR_OTHER);
    EXPECT(handled, MPI_ERR_OTHER);
    MPI_Win_free(&win);
    EXPECT(deleted, 2);
}

int main(int argc, char **argv) {
    static int memory[N];
    MPI_Init(&argc, &argv);
    begin();
    struct window w = {.mine = memory, .step = 1};
    MPI_Win_create(memory, sizeof memory, sizeof(int), MPI_INFO_NULL, WORLD, &w.win);
    exercise(w, MPI_WIN_FLAVOR_CREATE);
    MPI_Win_allocate(sizeof memory, sizeof(int), MPI_INFO_NULL, WORLD, &w.mine, &w.win);
    exercise(w, MPI_WIN_FLAVOR_ALLOCATE);
    w = (struct window){.mine = memory, .step = sizeof(int)};
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &w.win);
    MPI_Win_attach(w.win, memory, sizeof memory);
    MPI_Get_address(memory, w.at + rank);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, w.at, 1, MPI_AINT, WORLD);
    exercise(w, MPI_WIN_FLAVOR_DYNAMIC);
    shared_memory();
    return end();
}
