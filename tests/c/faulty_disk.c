/* For LD_PRELOAD. It stands between a rank and its disk, as these variables say:
 *
 *   FAULT="CALL N WHAT"   the Nth CALL of rank $FAULT_RANK fails with the errno WHAT. With "any" every call counts. WHAT
 *                         may also be "kill" or "hang".
 *   FAULT=stutter         every other read and write is interrupted, and the rest are short
 *   FAULT=count           each rank prints its number of reads and writes
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static long transfers;
static int written = -1;

static int is_set(const char *word) { return !strcmp(getenv("FAULT") ?: "", word); }

static int fails(const char *call) {
    static long calls;
    char wanted[20], what[20];
    long nth;
    if (sscanf(getenv("FAULT") ?: "", "%19s %ld %19s", wanted, &nth, what) != 3) return 0;
    if (strcmp(getenv("RMPI_RANK") ?: "", getenv("FAULT_RANK") ?: "0")) return 0;
    if ((strcmp(wanted, call) && strcmp(wanted, "any")) || ++calls != nth) return 0;
    if (!strcmp(what, "kill")) raise(SIGKILL);
    if (!strcmp(what, "hang")) puts("hanging"), fflush(stdout), sleep(600);
    errno = atoi(what);
    return 1;
}

static int stutters(size_t *count) {
    transfers++;
    if (!is_set("stutter")) return 0;
    *count = *count / 3 + (*count > 0);
    errno = EINTR;
    return transfers % 2;
}

ssize_t pwrite(int file, const void *data, size_t count, off_t offset) {
    written = file;
    return fails("pwrite") || stutters(&count) ? -1 : REAL(pwrite)(file, data, count, offset);
}

ssize_t pread(int file, void *data, size_t count, off_t offset) {
    return fails("pread") || stutters(&count) ? -1 : REAL(pread)(file, data, count, offset);
}

int fsync(int file) { return fails("fsync") ? -1 : REAL(fsync)(file); }

int rename(const char *old, const char *new) { return fails("rename") ? -1 : REAL(rename)(old, new); }

int close(int file) {
    int result = REAL(close)(file);
    if (file != written) return result;
    written = -1;
    return fails("close") ? -1 : result;
}

__attribute__((destructor)) static void report(void) {
    if (is_set("count") && getenv("RMPI_RANK")) printf("%ld\n", transfers);
}
