/* Preloaded before adapter.c, it makes a stale registration lose data, as on hardware. It is not for timing.
 *
 * Each writable registration is pinned through io_uring, which takes the same kind of pin as an adapter and needs no
 * privilege. When an RDMA read is posted, a byte is stored in each page of its target, and fetched through the pin. If one
 * differs, the address has other pages by now, and the read moves nothing. The sources of reads are not checked.
 *
 * With RDMAV_FORK_SAFE, registered pages are also hidden from a forked child, as in rdma-core 35 to 50.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <linux/io_uring.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
#undef ibv_reg_mr
#undef ibv_reg_mr_iova2

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

enum { KEYS = 1 << 16, PINS = 1 << 12 };

/* For each key, its place in the ring's table of buffers. Place 0 is never used. */
static unsigned places[KEYS];
static bool is_taken[PINS];
static int ring, channel[2];
static struct io_uring_params layout;
static char *queues;
static struct io_uring_sqe *request;
static int (*post_to_adapter)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static void require(bool condition, const char *what) {
    if (condition) return;
    perror(what);
    abort();
}

static void open_ring(void) {
    ring = syscall(SYS_io_uring_setup, 1, &layout);
    require(ring >= 0 && pipe(channel) == 0, "pins.c: io_uring_setup");
    queues = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    request = mmap(NULL, sizeof *request, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    require(queues != MAP_FAILED && request != MAP_FAILED, "pins.c: mmap");
    static struct iovec none[PINS];
    require(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, none, PINS) == 0, "pins.c: io_uring_register");
}

/* Empty memory ends the pin. */
static bool pin(unsigned place, struct iovec memory) {
    struct io_uring_rsrc_update2 update = {.offset = place, .data = (uintptr_t)&memory, .nr = 1};
    is_taken[place] = syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof update) == 1 &&
                      memory.iov_len;
    return is_taken[place];
}

/* The byte that the pinned page has for this address. */
static char pinned_byte(unsigned place, volatile char *address) {
    *request = (struct io_uring_sqe){
        .opcode = IORING_OP_WRITE_FIXED, .fd = channel[1], .addr = (uintptr_t)address, .len = 1, .buf_index = place};
    ++*(unsigned *)(queues + layout.sq_off.tail);
    require(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1, "pins.c: io_uring_enter");
    unsigned head = (*(unsigned *)(queues + layout.cq_off.head))++;
    struct io_uring_cqe *results = (struct io_uring_cqe *)(queues + layout.cq_off.cqes);
    char byte;
    require(results[head % layout.cq_entries].res == 1 && read(channel[0], &byte, 1) == 1, "pins.c: fetching a byte");
    return byte;
}

static bool has_its_pages(const struct ibv_sge *target) {
    unsigned place = places[target->lkey % KEYS];
    uintptr_t last_in_page = getpagesize() - 1;
    for (uintptr_t at = target->addr; at < target->addr + target->length; at = (at | last_in_page) + 1) {
        volatile char *address = (char *)at;
        char before = *address;
        char probe = ~pinned_byte(place, address);
        *address = probe;
        bool is_same = pinned_byte(place, address) == probe;
        *address = before;
        if (!is_same) return false;
    }
    return true;
}

static int post(struct ibv_qp *queue_pair, struct ibv_send_wr *first, struct ibv_send_wr **refused) {
    for (struct ibv_send_wr *work = first; work; work = work->next)
        if (work->opcode == IBV_WR_RDMA_READ && work->num_sge && !has_its_pages(work->sg_list)) work->num_sge = 0;
    return post_to_adapter(queue_pair, first, refused);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = NEXT(ibv_open_device)(device);
    if (!context) return NULL;
    if (!ring) open_ring();
    post_to_adapter = context->ops.post_send;
    context->ops.post_send = post;
    return context;
}

int ibv_dereg_mr(struct ibv_mr *region) {
    unsigned *place = &places[region->lkey % KEYS];
    if (*place) pin(*place, (struct iovec){0});
    *place = 0;
    if (getenv("RDMAV_FORK_SAFE")) madvise(region->addr, region->length, MADV_DOFORK);
    return NEXT(ibv_dereg_mr)(region);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t length, uint64_t iova, unsigned access) {
    struct ibv_mr *region = NEXT(ibv_reg_mr_iova2)(domain, start, length, iova, access);
    if (region && getenv("RDMAV_FORK_SAFE")) madvise(start, length, MADV_DONTFORK);
    if (!region || !(access & IBV_ACCESS_LOCAL_WRITE)) return region;
    unsigned place = 1;
    while (place < PINS && is_taken[place]) place++;
    if (place == PINS || !pin(place, (struct iovec){start, length})) {
        ibv_dereg_mr(region);
        errno = ENOMEM;
        return NULL;
    }
    places[region->lkey % KEYS] = place;
    return region;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(domain, start, length, (uintptr_t)start, access);
}
