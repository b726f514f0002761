/* What the C tests share. Each rank keeps a log, and rank 0 prints them all at the end, so that the output of a run on
 * one library can be compared with that on another. They need four ranks or more. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { LOG_BYTES = 1 << 16, MAX_RANKS = 16 };

/* With LARGE, the harness renames each function to its large-count form. */
#ifdef LARGE
#include <large.h>
typedef MPI_Count count_t, bytes_t;
typedef MPI_Aint disp_t;
#else
typedef int count_t, disp_t;
typedef MPI_Aint bytes_t;
#endif

/* Makes a collective call. With NONBLOCKING it makes the other, and waits. With PERSISTENT it makes the third form. */
#ifdef NONBLOCKING
#define EITHER(blocking, starting, ...)                  \
    do {                                                 \
        MPI_Request request;                             \
        starting(__VA_ARGS__, &request);                 \
        MPI_Wait(&request, MPI_STATUS_IGNORE);           \
    } while (0)
#elif defined PERSISTENT
#define EITHER(blocking, starting, ...)                            \
    do {                                                           \
        MPI_Request request;                                       \
        blocking##_init(__VA_ARGS__, MPI_INFO_NULL, &request);     \
        MPI_Start(&request);                                       \
        MPI_Wait(&request, MPI_STATUS_IGNORE);                     \
        MPI_Request_free(&request);                                \
    } while (0)
#else
#define EITHER(blocking, starting, ...) blocking(__VA_ARGS__)
#endif

static int rank, size, next, previous, logged;
static char logs[MAX_RANKS][LOG_BYTES];

/* Logs a value, and fails unless it is the expected one. */
#define EXPECT(value, expected) expect(#value, (double)(value), (double)(expected), __LINE__)

static void expect(const char *words, double value, double expected, int line) {
    logged += snprintf(logs[rank] + logged, LOG_BYTES - logged, "%d: %.60s is %g\n", rank, words, value);
    if (value != expected || logged >= LOG_BYTES) {
        fprintf(stderr, "line %d, rank %d: %s is %g, not %g\n", line, rank, words, value, expected);
        exit(1);
    }
}

static inline int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}
#define FAILS(call, class) expect(#call, class_of(call), class, __LINE__)

static void begin(void) {
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
}

static int end(void) {
    MPI_Gather(rank ? logs[rank] : MPI_IN_PLACE, LOG_BYTES, MPI_CHAR, logs, LOG_BYTES, MPI_CHAR, 0, WORLD);
    for (int i = 0; rank == 0 && i < size; i++) fputs(logs[i], stdout);
    return MPI_Finalize();
}
