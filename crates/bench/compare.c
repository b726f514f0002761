/* One standard MPI program for `compare` to time on every runtime:
 *
 *     compare.c RUN JOB JOBS TURNS BATCH_SECONDS OFFSET PIECE_BYTES RING_PIECES [TEST BYTES]...
 *
 * In each turn it prints "TEST BYTES MICROSECONDS BEFORE AFTER": the median of a few batches, each timed on its slowest
 * rank, and the cores' distance on either side of them. The data is checked afterwards. Unless PIECE_BYTES is 0,
 * `pingpong` and `fresh` go through a bare ring. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kinds.h"

enum { BATCHES = 3 };

static double batch(const struct kind *kind, long steps) {
    MPI_Barrier(WORLD);
    double seconds = -MPI_Wtime();
    for (long number = 0; number < steps; number++) kind->step(number);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

static void sample(const struct kind *kind, long bytes, long steps) {
    double times[BATCHES];
    batch(kind, steps); /* The other jobs have emptied the caches. */
    double before = distance(rank);
    for (int i = 0; i < BATCHES; i++) {
        double time = batch(kind, steps) / steps / kind->messages;
        int place = i;
        for (; place > 0 && times[place - 1] > time; place--) times[place] = times[place - 1];
        times[place] = time;
    }
    double after = distance(rank);
    if (rank == 0) printf("%s %ld %f %f %f\n", kind->name, bytes, 1e6 * times[BATCHES / 2], before, after);
}

static void check(const struct kind *kind, long parts, int block) {
    if (kind->result == SECOND ? !is_second() : kind->result == PAIRED && rank == peer()) return;
    int factor = kind->result == SUM ? size : kind->result == PREFIX ? rank + 1 : 1;
    for (long i = 0; i < (block ? count / block * block : count * parts); i += kind->result == VALUES ? 2 : 1) {
        long place = block ? i / block * 2 * block + i % block : i;
        if (target[place] != factor * source[block ? place : i % count]) fail("wrong data arrived");
    }
}

static void measure(const struct kind *kind, long bytes, int turns, double batch_seconds, long offset) {
    count = bytes / 8;
    int block = kind->block < count ? kind->block : count;
    long parts = kind->parts == RANKS ? size : kind->parts, steps = size;
    long sent_parts = size > NEIGHBOURS ? size : NEIGHBOURS;
    /* A vector's gaps take a second part, and the last pair of `maxloc` one more number. */
    char *source_pages = aligned_alloc(4096, ((offset + bytes * sent_parts) | 4095) + 1);
    char *target_pages = aligned_alloc(4096, ((offset + bytes * (parts + 1)) | 4095) + 1);
    if (!source_pages || !target_pages) fail("out of memory; give smaller --sizes");
    source = (double *)(source_pages + offset), target = (double *)(target_pages + offset);
    for (long i = 0; i < count * sent_parts; i++) source[i] = i % count % 97 + 1;
    memset(target, 0, bytes * (parts + 1));
    MPI_Type_vector(block ? count / block : 0, block, 2 * block, MPI_DOUBLE, &vector);
    MPI_Type_commit(&vector);

    batch(kind, steps);
    /* It takes two long batches, since one may have been interrupted. */
    while (batch(kind, steps) < batch_seconds / 2 || batch(kind, steps) < batch_seconds / 2) steps *= 2;
    for (int turn = 0; turn < turns; turn++) {
        take_next_turn();
        sample(kind, bytes, steps);
    }
    take_next_turn();
    check(kind, parts, block);
    MPI_Type_free(&vector);
    free(source_pages), free(target_pages);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    char path[256];
    snprintf(path, sizeof path, "/dev/shm/%s.%s", argv[1], argv[2]);
    map_shared(path, size);
    piece_bytes = atol(argv[7]), ring_pieces = atol(argv[8]);
    join_turns(argv[1], atoi(argv[2]), atoi(argv[3]), rank);
    if (piece_bytes && !shared) fail("a ring needs two ranks on this machine");
    MPI_Op_create(add, 1, &user_sum);
    for (int word = 9; word + 1 < argc; word += 2)
        for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++)
            if (!strcmp(argv[word], KINDS[i].name))
                measure(KINDS + i, atol(argv[word + 1]), atoi(argv[4]), atof(argv[5]), atol(argv[6]));
    fflush(stdout);
    leave_turns();
    return MPI_Finalize();
}
