/* What memory.c loads late. With one of the macros below, it is instead a library to preload. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

#if defined TRACER
/* An I/O tracer, which takes a lock to count each call. It looks up madvise before rmpi starts. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int (*next_madvise)(void *, size_t, int);
static long calls;

__attribute__((constructor)) static void start(void) { next_madvise = NEXT(madvise); }

static void count(void) {
    pthread_mutex_lock(&lock);
    calls++;
    pthread_mutex_unlock(&lock);
}

ssize_t read(int descriptor, void *buffer, size_t bytes) {
    count();
    return NEXT(read)(descriptor, buffer, bytes);
}

int poll(struct pollfd *descriptors, nfds_t length, int timeout) {
    int ready = NEXT(poll)(descriptors, length, timeout);
    count();
    return ready;
}

int madvise(void *start, size_t bytes, int advice) {
    count();
    return next_madvise(start, bytes, advice);
}

void unmap_locked(void *start, size_t bytes) {
    pthread_mutex_lock(&lock);
    munmap(start, bytes);
    pthread_mutex_unlock(&lock);
}

#elif defined OLD_KERNEL
/* A kernel that leaves a feature out of its reply. */
int ioctl(int descriptor, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    struct uffdio_api *argument = va_arg(arguments, void *);
    va_end(arguments);
    int status = NEXT(ioctl)(descriptor, request, argument);
    if ((unsigned)request == UFFDIO_API) argument->features &= ~UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
    return status;
}

#elif defined SEALED
/* A system that lets nobody write to the C library's tables. */

int mprotect(void *start, size_t bytes, int rights) {
    Dl_info object;
    if (dladdr(start, &object) && strstr(object.dli_fname, "libc.so")) {
        errno = EPERM;
        return -1;
    }
    return NEXT(mprotect)(start, bytes, rights);
}

#else
int advise(void *start, size_t bytes, int advice) { return madvise(start, bytes, advice); }
#endif
