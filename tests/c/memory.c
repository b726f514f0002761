/* Registered memory never goes stale, and the process stays the program's. Two ranks over verbs; rank 1 is the one that is
 * put to the test. Run as: memory NAME N, with memory_library.c built as memory_library.so in its run path. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "require.h"

enum { PAGE = 4096, BYTES = 40 * PAGE, USES = 40, GUARD_INSTALL = 102, GUARD_REMOVE = 103 };
enum { PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS, DATA = PROT_READ | PROT_WRITE };

static int rank;

static char *map(void *start, size_t bytes, int rights) {
    char *mapped = mmap(start, bytes, rights, PRIVATE | (start ? MAP_FIXED : 0), -1, 0);
    REQUIRE(mapped != MAP_FAILED);
    return mapped;
}

static int holds(const char *memory, size_t bytes, char value) {
    for (size_t i = 0; i < bytes; i += PAGE)
        if (memory[i] != value) return 0;
    return 1;
}

/* Whether a message from rank 0 arrives in the buffer's present pages. */
static int arrives(char *buffer) {
    static char round;
    round = round % 100 + 1;
    memset(buffer, rank ? 0 : round, BYTES);
    MPI_Bcast(buffer, BYTES, MPI_BYTE, 0, WORLD);
    return holds(buffer, BYTES, round);
}

static char *cached(char *buffer) {
    for (int i = 0; i < USES; i++) REQUIRE(arrives(buffer));
    return buffer;
}

/* The ways to lose a page. Those with a guard region do nothing before Linux 6.13. */

typedef int advise(void *, size_t, int);

static void guard_with(advise *call, char *buffer) {
    if (call(buffer + PAGE, PAGE, GUARD_INSTALL) == 0) REQUIRE(madvise(buffer + PAGE, PAGE, GUARD_REMOVE) == 0);
}

static int direct(void *start, size_t bytes, int advice) { return madvise(start, bytes, advice); }

static int by_number(void *start, size_t bytes, int advice) { return syscall(SYS_madvise, start, bytes, advice); }

static int by_process(void *start, size_t bytes, int advice) {
    int self = syscall(SYS_pidfd_open, getpid(), 0);
    ssize_t done = process_madvise(self, &(struct iovec){start, bytes}, 1, advice, 0);
    close(self);
    return done < 0;
}

static advise *volatile pointer_in_data = madvise;

static advise *found(const char *library, int flags, const char *name) {
    void *handle = dlopen(library, flags);
    REQUIRE(handle && dlsym(handle, name));
    return dlsym(handle, name);
}

static void guard(char *buffer) { guard_with(direct, buffer); }
static void guard_by_posix(char *buffer) { guard_with(posix_madvise, buffer); }
static void guard_by_number(char *buffer) { guard_with(by_number, buffer); }
static void guard_by_process(char *buffer) { guard_with(by_process, buffer); }
static void guard_by_pointer(char *buffer) { guard_with(pointer_in_data, buffer); }
static void guard_by_dlsym(char *buffer) { guard_with(found("libc.so.6", RTLD_NOW, "madvise"), buffer); }

static void guard_by_later_library(char *buffer) {
    guard_with(found("memory_library.so", RTLD_LAZY | RTLD_DEEPBIND, "advise"), buffer);
}

static void segment_with(void *(*attach)(int, const void *, int), char *buffer) {
    int segment = shmget(IPC_PRIVATE, PAGE, 0600);
    REQUIRE(shmdt(attach(segment, buffer + BYTES - PAGE, SHM_REMAP)) == 0);
    shmctl(segment, IPC_RMID, NULL);
    REQUIRE(mremap(buffer, BYTES - PAGE, BYTES, 0) == buffer);
}

static void *attach_by_number(int segment, const void *start, int flags) {
    return (void *)syscall(SYS_shmat, segment, start, flags);
}

static void segment(char *buffer) { segment_with(shmat, buffer); }
static void segment_by_number(char *buffer) { segment_with(attach_by_number, buffer); }
static void discard(char *buffer) { REQUIRE(madvise(buffer, BYTES, MADV_DONTNEED) == 0); }
static void map_over(char *buffer) { map(buffer, BYTES, DATA); }

#define WAY(lose) {#lose, lose}
static const struct {
    const char *name;
    void (*lose)(char *);
} ways[] = {WAY(guard),   WAY(guard_by_posix),    WAY(guard_by_number), WAY(guard_by_process),
            WAY(discard), WAY(guard_by_pointer),  WAY(guard_by_dlsym),  WAY(guard_by_later_library),
            WAY(segment), WAY(segment_by_number), WAY(map_over)};

static void lost_pages(int from_alloc_mem) {
    for (int way = 0; way < LENGTH(ways); way++) {
        char *buffer;
        if (from_alloc_mem) MPI_Alloc_mem(BYTES, MPI_INFO_NULL, &buffer);
        else buffer = map(NULL, BYTES, DATA);
        REQUIRE((uintptr_t)buffer % PAGE == 0);
        if (from_alloc_mem) REQUIRE(arrives(buffer));
        else cached(buffer);
        if (rank) ways[way].lose(buffer);
        if (!arrives(buffer)) printf("stale after %s\n", ways[way].name);
    }
}

/* Two neighbours that the kernel would have merged, but for the watch on the first. Free addresses follow them. */
static char *split_mapping(void) {
    char *start = map(NULL, 5 * BYTES, PROT_NONE) + BYTES;
    REQUIRE(mprotect(start, BYTES, DATA) == 0);
    cached(start);
    REQUIRE(mprotect(start + BYTES, BYTES, DATA) == 0);
    memset(start, 1, BYTES);
    memset(start + BYTES, 2, BYTES);
    return start;
}

static int is_mapped(char *page) { return msync(page, PAGE, MS_ASYNC) == 0; }

static void require_grown(char *grown) {
    REQUIRE(grown != MAP_FAILED);
    REQUIRE(holds(grown, BYTES, 1) && holds(grown + BYTES, BYTES, 2) && holds(grown + 2 * BYTES, BYTES, 0));
    REQUIRE(arrives(grown));
}

static void split_mremap(int unused) {
    char *start = split_mapping();
    REQUIRE(mremap(start, 2 * BYTES, 3 * BYTES, 0) == MAP_FAILED && errno == ENOMEM);
    REQUIRE(mremap(start, 2 * BYTES, 1ul << 46, MREMAP_MAYMOVE) == MAP_FAILED && errno == ENOMEM);
    REQUIRE(mremap(start, 3 * BYTES, 4 * BYTES, MREMAP_MAYMOVE) == MAP_FAILED && errno == EFAULT);
    char *moved = mremap(start, 2 * BYTES - 1, 3 * BYTES - 1, MREMAP_MAYMOVE);
    REQUIRE(!is_mapped(start) && !is_mapped(start + BYTES));
    require_grown(moved);

    start = split_mapping();
    munmap(start + 2 * BYTES, BYTES);
    REQUIRE(syscall(SYS_mremap, start, 2 * BYTES, 3 * BYTES, 0) == (long)start);
    require_grown(start);

    start = split_mapping();
    char *target = map(NULL, 3 * BYTES, PROT_NONE);
    REQUIRE(mremap(start, 2 * BYTES, BYTES + PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    REQUIRE(holds(target, BYTES, 1) && target[BYTES] == 2 && !is_mapped(start + BYTES + PAGE));

    start = split_mapping();
    moved = mremap(start, 2 * BYTES, 2 * BYTES, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    REQUIRE(moved != MAP_FAILED && holds(moved, BYTES, 1) && holds(moved + BYTES, BYTES, 2));
    REQUIRE(holds(start, 2 * BYTES, 0) && arrives(start));
}

static atomic_int must_stop;

static void *grow(void *unused) {
    for (unsigned seed = 1; !must_stop;) {
        size_t bytes = (100 + rand_r(&seed) % 100) * PAGE;
        char *memory = map(NULL, bytes, DATA);
        memory[0] = memory[bytes - 1] = 1;
        usleep(20);
        memory = mremap(memory, bytes, 2 * bytes, MREMAP_MAYMOVE);
        REQUIRE(memory != MAP_FAILED && memory[0] == 1 && memory[bytes - 1] == 1);
        munmap(memory, 2 * bytes);
    }
    return NULL;
}

/* Another thread's mappings come and go next to buffers that are being cached. */
static void racing_mremap(int buffers) {
    pthread_t thread;
    pthread_create(&thread, NULL, grow, NULL);
    for (int i = 0; i < buffers; i++) {
        char *memory = map(NULL, BYTES + 256 * PAGE, DATA);
        for (int use = 0; use < USES; use++) MPI_Bcast(memory + i % 256 * PAGE, BYTES, MPI_BYTE, 0, WORLD);
        munmap(memory, BYTES + 256 * PAGE);
    }
    must_stop = 1;
    pthread_join(thread, NULL);
}

static void child_reads(int unused) {
    char *buffers[2] = {cached(map(NULL, BYTES, DATA))};
    MPI_Alloc_mem(BYTES, MPI_INFO_NULL, &buffers[1]);
    for (int i = 0; i < 2; i++) {
        memset(buffers[i], 7, BYTES);
        pid_t child = fork();
        if (child == 0) _exit(!holds(buffers[i], BYTES, 7));
        int status;
        REQUIRE(waitpid(child, &status, 0) == child && status == 0);
        REQUIRE(arrives(buffers[i]));
    }
}

static int threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int entries = 0;
    while (readdir(tasks)) entries++;
    closedir(tasks);
    return entries - 2;
}

static void say_ok(void) { puts("ok"); }

/* A child keeps the parent's descriptors open, and that must not keep the parent's munmap waiting. */
static void leave_by_pthread_exit(int unused) {
    char *buffer = cached(map(NULL, BYTES, DATA));
    int channel[2];
    REQUIRE(pipe(channel) == 0);
    pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    close(channel[child == 0]);
    if (child == 0) _exit(read(channel[0], buffer, 1));
    MPI_Finalize();
    REQUIRE(munmap(buffer, BYTES) == 0);
    close(channel[1]);
    REQUIRE(waitpid(child, NULL, 0) == child);
    /* A thread that has been joined may be listed a little longer. */
    while (threads() > 1) usleep(1000);
    atexit(say_ok);
    pthread_exit(NULL);
}

/* The tracer's own allocator gives memory back while the tracer holds its lock. */
static void traced(int unused) {
    void (*unmap_locked)(void *, size_t) = dlsym(RTLD_DEFAULT, "unmap_locked");
    REQUIRE(unmap_locked);
    for (int i = 0; i < 3; i++) unmap_locked(cached(map(NULL, BYTES, DATA)), BYTES);
}

int main(int argc, char **argv) {
    static const struct test tests[] = {{"lost_pages", lost_pages},       {"split_mremap", split_mremap},
                                        {"racing_mremap", racing_mremap}, {"child_reads", child_reads},
                                        {"traced", traced},               {"pthread_exit", leave_by_pthread_exit}};
    rank = atoi(getenv("RMPI_RANK"));
    /* One use of each before MPI_Init leaves the loader's old answer in the program. */
    direct(NULL, 0, MADV_NORMAL);
    by_number(NULL, 0, MADV_NORMAL);
    REQUIRE(run_named(tests, LENGTH(tests), argc, argv) == MPI_SUCCESS);
    say_ok();
}
