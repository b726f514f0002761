/* What `compare.c` does with no library in the way: it measures the distance between two ranks' cores, and passes
 * messages through a bare ring, which has no matching and no checks. Both need a file that the two ranks can map. */
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BOUNCES = 200, DISTANCE_TRIES = 5, RING_BYTES = 1 << 20 };

struct counter {
    _Alignas(128) atomic_long value;
};

static struct {
    char rings[2][RING_BYTES];
    struct counter written[2], read[2], bounces;
} *shared;

/* Leaves `shared` null unless there are two ranks and both have the file. */
static void map_shared(const char *path, int size) {
    int file = open(path, O_RDWR), is_shared = size == 2 && ftruncate(file, sizeof *shared) == 0;
    void *memory = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    is_shared &= memory != MAP_FAILED;
    MPI_Allreduce(MPI_IN_PLACE, &is_shared, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (is_shared) shared = memory;
}

static void await_count(struct counter *counter, long least) {
    /* Acquire: pairs with the release in `set_count`. */
    for (long spins = 1; atomic_load_explicit(&counter->value, memory_order_acquire) < least; spins++)
        if (spins % 65536 == 0) sched_yield(); /* The ranks may have one core between them. */
}

static void set_count(struct counter *counter, long value) {
    /* Release: pairs with the acquire in `await_count`. */
    atomic_store_explicit(&counter->value, value, memory_order_release);
}

/* Microseconds for a cache line to pass between the two ranks, or 0 if that is unknown. */
static double distance(int rank) {
    static long bounces;
    double least = 0;
    for (int i = 0; shared && i < DISTANCE_TRIES; i++) {
        double seconds = -MPI_Wtime();
        for (long end = bounces + 2 * BOUNCES; bounces < end; bounces += 2) {
            await_count(&shared->bounces, bounces + rank);
            set_count(&shared->bounces, bounces + rank + 1);
        }
        seconds += MPI_Wtime();
        if (i == 0 || seconds < least) least = seconds;
    }
    return 1e6 * least / (2 * BOUNCES);
}

/* The ring's pieces, and how many of them it holds. */
static long piece_bytes, ring_pieces;

static long piece_of(long rest) { return rest < piece_bytes ? rest : piece_bytes; }

static void ring_send(int rank, const char *data, long bytes) {
    static long pieces;
    for (long offset = 0; offset < bytes; offset += piece_bytes) {
        await_count(&shared->read[rank], pieces + 1 - ring_pieces);
        memcpy(shared->rings[rank] + pieces % ring_pieces * piece_bytes, data + offset, piece_of(bytes - offset));
        set_count(&shared->written[rank], ++pieces);
    }
}

static void ring_receive(int peer, char *data, long bytes) {
    static long pieces;
    for (long offset = 0; offset < bytes; offset += piece_bytes) {
        await_count(&shared->written[peer], pieces + 1);
        memcpy(data + offset, shared->rings[peer] + pieces % ring_pieces * piece_bytes, piece_of(bytes - offset));
        set_count(&shared->read[peer], ++pieces);
    }
}
