/* What the tests of costs and limits share. Unlike check.h it keeps no log, so a check may run a million times. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define SELF MPI_COMM_SELF
#define LENGTH(array) (int)(sizeof(array) / sizeof(array)[0])

#define REQUIRE(condition)                                                       \
    do {                                                                         \
        if (!(condition)) {                                                      \
            fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                             \
        }                                                                        \
    } while (0)

/* One of several tests in a program, which is run as PROGRAM NAME N. */
struct test {
    const char *name;
    void (*run)(int n);
};

static inline int world_rank(void) {
    int rank;
    MPI_Comm_rank(WORLD, &rank);
    return rank;
}

static inline int world_size(void) {
    int size;
    MPI_Comm_size(WORLD, &size);
    return size;
}

/* Zeroed memory that lasts until the process ends. */
static inline void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    REQUIRE(memory);
    return memory;
}

static inline int run_named(const struct test *tests, int count, int argc, char **argv) {
    REQUIRE(argc == 3);
    for (int i = 0; i < count; i++) {
        if (strcmp(tests[i].name, argv[1]) == 0) {
            MPI_Init(NULL, NULL);
            tests[i].run(atoi(argv[2]));
            return MPI_Finalize();
        }
    }
    fprintf(stderr, "there is no test %s\n", argv[1]);
    return 1;
}
