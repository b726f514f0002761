/* A timed model of an InfiniBand adapter, preloaded over libibverbs, so that any runtime runs on it unchanged.
 *
 * Each process is a node with one port. Packets cross a shared file and are held back until hardware would deliver
 * them; calls spin for what they would cost. docs/benchmarks.md has the constants, and what is not modelled.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum { NODES = 16, QUEUES = 256, KEYS = 1 << 16, SGES = 8, INLINE = 256, MTU = 4096, FIRST_QPN = 0x100 };

enum {
    RING = 2 << 20,
    HEAD = 256,
    TAIL = 64,
    SHORT = 512,
    WHOLE = 2048,
    CARRIED_WRITE = 8192,
    LONGEST_SEND = 768 << 10
};

enum { UCX_FLUSH_KEY = 0xff }; /* UCX flushes by reading address 0, for which it has a real key only on mlx5 */

/* Nanoseconds. */
enum { FLIGHT = 600, FETCH = 350, DOORBELL = 60, GAP = 40, ATOMIC = 400, CREATE_QP = 400000, MODIFY_QP = 150000 };

typedef uint64_t ns;
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LINE _Alignas(64)
#define SLOT(number) (((number) - FIRST_QPN) % QUEUES) /* a slot that is used again gets a new number */
#define IS_ATOMIC(opcode) ((opcode) == IBV_WR_ATOMIC_CMP_AND_SWP || (opcode) == IBV_WR_ATOMIC_FETCH_AND_ADD)
#define REFUSE(code) (errno = (code), NULL)

/* What the nodes share. */
struct packet {
    ns due;
    uint64_t address;
    uint32_t size, length, carried, to, from, immediate, receives;
    uint8_t opcode;
    _Atomic uint8_t landing;
    LINE char data[];
};

enum { IN_FLIGHT, LANDING, LANDED };

struct ring {
    _Alignas(4096) _Atomic uint64_t written;
    LINE _Atomic uint64_t read;
    LINE char bytes[RING];
};

struct node {
    LINE int pid;
    LINE _Atomic ns port_free; /* when its link will have sent all that it was given */
    LINE _Atomic ns atomics_free;
    LINE atomic_flag in_atomic; /* the adapter's atomics exclude each other, and not the processor's */
    LINE uint64_t replies[KEYS];

    struct {
        LINE _Atomic uint64_t posted;
        LINE _Atomic uint64_t claimed;
    } receives[QUEUES];

    struct {
        _Atomic int state;
        uint32_t number, receives, qkey, rnr_ns;
    } pairs[QUEUES];

    struct key {
        uint64_t start, end;
        uint32_t key, access;
    } keys[KEYS];
    struct ring from[NODES];
};

static struct fabric {
    _Atomic int count;
    struct node nodes[NODES];
} *fabric;

/* What each keeps to itself. */
struct cq {
    struct ibv_cq v;
    struct ibv_wc *entries;
    unsigned size, head, tail;
};

struct channel {
    struct ibv_comp_channel v;
    struct ibv_cq *armed;
};

struct ah {
    struct ibv_ah v;
    int node;
};

struct receive {
    uint64_t id;
    int count;
    struct ibv_sge sge[SGES];
};

struct rq {
    struct ibv_srq v;
    struct receive *entries;
    unsigned index, size;
    uint64_t head, tail;
};

struct send {
    struct ibv_send_wr wr;
    struct ibv_sge sge[SGES];
    char data[INLINE];
    size_t length;
    ns ready, due, done;
    int status, node;
    struct packet *packet;
    uint64_t ring_end;
    unsigned reply;
};

struct qp {
    struct ibv_qp v;
    struct ibv_qp_cap cap;
    struct rq *rq;
    struct send *entries;
    uint64_t freed, retired, sent, posted, seen;
    int all, node, peer;
    ns last, last_read, last_landing;
    uint64_t landed;
};

static struct node *self;
static int me, hollow, queue_count, pair_count, key_cursor;
static unsigned event_head, event_tail, reply_cursor;
static struct ibv_async_event events[QUEUES];
static struct qp *pairs[QUEUES];
static uint64_t ring_read[NODES];
static double ns_per_byte, pin_ns_per_byte, register_ns, deregister_ns, relaxed_ns;
static atomic_flag busy = ATOMIC_FLAG_INIT;
static long counts[6];

enum { REQUESTS, DOORBELLS, REGISTRATIONS, NOT_READY, DROPS, CONNECTIONS };

/* For a benchmark. While hollow, only the ends of a long payload move, since hardware spends no processor on it. */
void adapter_set_hollow(int on) { hollow = on; }

const long *adapter_counts(void) { return counts; }

static ns now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000ull + t.tv_nsec;
}

static void spin_until(ns end) {
    while (now() < end) {
    }
}

static void lock(void) {
    while (atomic_flag_test_and_set_explicit(&busy, memory_order_acquire)) sched_yield();
}

static void unlock(void) { atomic_flag_clear_explicit(&busy, memory_order_release); }

static _Noreturn void die(const char *why) {
    fprintf(stderr, "model adapter: %s\n", why);
    abort();
}

static double setting(const char *name, double usual) { return getenv(name) ? atof(getenv(name)) : usual; }

/* A node's LID follows from its process id. sysfs links to these two descriptors, so each process reads its own. */
static int lid_of(int pid) { return pid % 0xbfff + 1; }

__attribute__((constructor)) static void publish_address(void) {
    for (int i = 0, file; i < 2; i++, close(file)) {
        file = memfd_create("address", MFD_CLOEXEC);
        dprintf(file, i ? "fe80:0000:0000:0000:0000:0000:0000:%04x\n" : "0x%x\n", lid_of(getpid()));
        dup3(file, 1000 + i, O_CLOEXEC);
    }
}

static int node_of(int lid) {
    for (int node = 0; node < fabric->count; node++) {
        if (lid_of(fabric->nodes[node].pid) != lid) continue;
        madvise(&fabric->nodes[node].from[me], sizeof(struct ring),
                MADV_POPULATE_WRITE); /* no page faults while timing */
        madvise(&self->from[node], sizeof(struct ring), MADV_POPULATE_WRITE);
        return node;
    }
    die("no port has that LID");
}

static void join(void) {
    int file = getenv("ADAPTER_FABRIC") ? open(getenv("ADAPTER_FABRIC"), O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (file < 0 || ftruncate(file, sizeof *fabric)) die("cannot open $ADAPTER_FABRIC");
    fabric = mmap(0, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (fabric == MAP_FAILED || (me = fabric->count++) >= NODES) die("no room on the fabric");
    self = &fabric->nodes[me], self->pid = getpid();
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    ns_per_byte = 8 / (0.97 * setting("ADAPTER_GBIT", 100));
    register_ns = setting("ADAPTER_REGISTER_NS", 16000), deregister_ns = setting("ADAPTER_DEREGISTER_NS", 16000);
    pin_ns_per_byte = setting("ADAPTER_PIN_NS_PER_BYTE", 0.06), relaxed_ns = setting("ADAPTER_RELAXED_NS", 0);
}

/* Clusters with adapters lift the lock limit, and the model pins nothing. */
int getrlimit(__rlimit_resource_t resource, struct rlimit *limit) {
    if (resource == RLIMIT_MEMLOCK) return limit->rlim_cur = limit->rlim_max = RLIM_INFINITY, 0;
    return syscall(SYS_prlimit64, 0, resource, NULL, limit);
}

int getrlimit64(__rlimit_resource_t resource, struct rlimit64 *limit) {
    return getrlimit(resource, (struct rlimit *)limit);
}

static int covers(struct node *node, uint32_t key, uint64_t start, size_t length, unsigned access) {
    struct key *k = &node->keys[key % KEYS];
    return !length ||
           (k->key == key && k->start <= start && start + length <= k->end && (k->access & access) == access);
}

/* Copies between a flat buffer and `length` bytes at `offset` of a list. */
static void move(const struct ibv_sge *sge, size_t offset, char *flat, size_t length, int inward) {
    for (; length; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        size_t part = MIN(length, sge->length - offset);
        char *at = (char *)sge->addr + offset;
        inward ? memcpy(at, flat, part) : memcpy(flat, at, part);
        flat += part, length -= part, offset = 0;
    }
}

static void move_packet(const struct ibv_sge *sge, size_t offset, struct packet *p, int inward) {
    if (p->carried == p->length) return move(sge, offset, p->data, p->length, inward);
    if (!p->carried) return;
    move(sge, offset, p->data, HEAD, inward);
    move(sge, offset + p->length - TAIL, p->data + HEAD, TAIL, inward);
}

static int move_across(struct node *to, struct send *s) {
    struct iovec near[SGES], far = {(void *)s->wr.wr.rdma.remote_addr, s->length};
    for (int i = 0; i < s->wr.num_sge; i++) near[i] = (struct iovec){(void *)s->sge[i].addr, s->sge[i].length};
    return (s->wr.opcode == IBV_WR_RDMA_READ ? process_vm_readv : process_vm_writev)(to->pid, near, s->wr.num_sge, &far,
                                                                                     1, 0) == (ssize_t)s->length;
}

static void complete(struct ibv_cq *queue, struct ibv_wc wc) {
    struct cq *cq = (struct cq *)queue;
    if (cq->tail - cq->head == cq->size) die("completion queue overrun");
    cq->entries[cq->tail++ % cq->size] = wc;
}

static ns book(_Atomic ns *free_from, ns from, ns duration) {
    ns free = *free_from;
    while (!atomic_compare_exchange_weak(free_from, &free, MAX(free, from) + duration)) {
    }
    return MAX(free, from) + duration;
}

/* Books `length` bytes on a node's link, and gives the time at which the last has left. Short packets slip in between.
 */
static ns occupy(struct node *node, ns from, size_t length) {
    return length <= SHORT ? from + GAP : book(&node->port_free, from, MAX(GAP, (ns)(length * ns_per_byte)));
}

/* Copies to or from a node's memory: directly if that is this process. */
static void reach(struct node *node, uint64_t address, void *flat, size_t length, int inward) {
    struct iovec near = {flat, length}, far = {(void *)address, length};
    if (node == self)
        inward ? memcpy(far.iov_base, flat, length) : memcpy(flat, far.iov_base, length);
    else
        (inward ? process_vm_writev : process_vm_readv)(node->pid, &near, 1, &far, 1, 0);
}

/* Carries out a plain write or an atomic, once. The target does that if it polls in time, and otherwise the origin. */
static void land(struct packet *p, struct node *origin, struct node *target) {
    if (!atomic_compare_exchange_strong(&p->landing, &(uint8_t){IN_FLIGHT}, LANDING)) {
        while (p->landing != LANDED) sched_yield();
        return;
    }
    if (IS_ATOMIC(p->opcode)) {
        uint64_t *operands = (uint64_t *)p->data, old, new;
        while (atomic_flag_test_and_set(&target->in_atomic)) sched_yield();
        reach(target, p->address, &old, 8, 0);
        new = p->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? old + operands[0] : old == operands[0] ? operands[1] : old;
        reach(target, p->address, &new, 8, 1);
        atomic_flag_clear(&target->in_atomic);
        origin->replies[p->immediate] = old;
    } else if (p->carried) {
        reach(target, p->address, p->data, p->carried == p->length ? p->length : HEAD, 1);
        if (p->carried != p->length) reach(target, p->address + p->length - TAIL, p->data + HEAD, TAIL, 1);
    }
    atomic_store_explicit(&p->landing, LANDED, memory_order_release);
}

/* Makes sure that the queue pair's writes and atomics before request `end` have reached the target's memory. */
static void land_until(struct qp *qp, uint64_t end) {
    for (; qp->landed < end; qp->landed++) {
        struct send *s = &qp->entries[qp->landed % qp->cap.max_send_wr];
        struct node *to = &fabric->nodes[s->node];
        if (s->packet && ring_read[s->node] < s->ring_end && (ring_read[s->node] = to->from[me].read) < s->ring_end)
            land(s->packet, self, to);
    }
}

static int claim_receive(struct qp *qp, struct node *to, unsigned index) {
    uint64_t claimed = to->receives[index].claimed;
    do {
        if (qp->v.qp_type == IBV_QPT_UD || claimed >= qp->seen) qp->seen = to->receives[index].posted;
        if (claimed >= qp->seen) return 0;
    } while (!atomic_compare_exchange_weak(&to->receives[index].claimed, &claimed, claimed + 1));
    return 1;
}

/* Puts a request on the wire. Returns 0 if it must wait. */
static int transmit(struct qp *qp, struct send *s, ns time) {
    int is_ud = qp->v.qp_type == IBV_QPT_UD, opcode = s->wr.opcode, is_read = opcode == IBV_WR_RDMA_READ;
    int is_write = opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    unsigned number = is_ud ? s->wr.wr.ud.remote_qpn : (unsigned)qp->peer, pair = SLOT(number);
    struct node *to = &fabric->nodes[s->node];
    if (is_read && !s->wr.wr.rdma.remote_addr && s->wr.wr.rdma.rkey == UCX_FLUSH_KEY) s->length = 0;
    if (!s->status && (is_read || is_write) &&
        !covers(to, s->wr.wr.rdma.rkey, s->wr.wr.rdma.remote_addr, s->length,
                is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE))
        s->status = IBV_WC_REM_ACCESS_ERR;
    int is_atomic = IS_ATOMIC(opcode);
    uint64_t address = is_atomic ? s->wr.wr.atomic.remote_addr : s->wr.wr.rdma.remote_addr;
    if (!s->status && is_atomic && (address % 8 || s->length != 8)) s->status = IBV_WC_REM_INV_REQ_ERR;
    if (!s->status && is_atomic && !covers(to, s->wr.wr.atomic.rkey, address, 8, IBV_ACCESS_REMOTE_ATOMIC))
        s->status = IBV_WC_REM_ACCESS_ERR;
    if (s->status) return s->done = time, 1;
    if (!s->due && is_atomic) s->due = book(&to->atomics_free, s->ready + FLIGHT, ATOMIC);
    if (!s->due)
        s->due = (is_read ? occupy(to, s->ready + FLIGHT, s->length) : occupy(self, s->ready, s->length)) + FLIGHT;
    s->due = MAX(s->due, s->wr.send_flags & IBV_SEND_FENCE ? MAX(qp->last, qp->last_read + FLIGHT) : qp->last);
    int state = to->pairs[pair].number == number ? to->pairs[pair].state : IBV_QPS_ERR;
    if (!is_ud && state == IBV_QPS_ERR) return s->status = IBV_WC_RETRY_EXC_ERR, s->done = time, 1;
    if (!is_ud && state < IBV_QPS_RTR) return s->due = time + FLIGHT, 0;
    if (is_read ||
        (is_write && s->length > CARRIED_WRITE && !hollow)) { /* these go straight to memory, so earlier ones first */
        if (time < qp->last_landing + FETCH) return 0;
        land_until(qp, qp->sent);
    }
    if (is_read) {
        if (!(hollow && s->length > WHOLE) && s->length && !move_across(to, s)) s->status = IBV_WC_REM_ACCESS_ERR;
        return qp->last_read = s->done = s->due, 1;
    }
    size_t carried = is_atomic                               ? 16
                     : s->length <= WHOLE                    ? s->length
                     : hollow                                ? HEAD + TAIL
                     : is_write && s->length > CARRIED_WRITE ? 0
                                                             : s->length;
    size_t size = (sizeof(struct packet) + carried + 63) & ~63ul;
    struct ring *ring = &to->from[me];
    uint64_t at = ring->written, skip = RING - at % RING < size ? RING - at % RING : 0;
    int needs_receive = opcode != IBV_WR_RDMA_WRITE && !is_atomic;
    int is_full =
        at + skip + size - ring_read[s->node] > RING && at + skip + size - (ring_read[s->node] = ring->read) > RING;
    if (is_full && needs_receive) return 0;
    if (needs_receive) {
        int is_heard =
            !is_ud || (state >= IBV_QPS_RTR && state != IBV_QPS_ERR && to->pairs[pair].qkey == s->wr.wr.ud.remote_qkey);
        if (s->ready > time + FETCH) return 0; /* pausing after "receiver not ready" */
        if (!is_heard || !claim_receive(qp, to, to->pairs[pair].receives)) {
            if (time < s->due) return 0; /* a receive may still be posted in time */
            if (is_ud) return counts[DROPS]++, s->done = time, 1;
            counts[NOT_READY]++;
            for (uint64_t n = qp->sent; n < qp->posted; n++) { /* go back, and send it all again */
                struct send *again = &qp->entries[n % qp->cap.max_send_wr];
                again->ready = time + to->pairs[pair].rnr_ns, again->due = 0;
            }
            return 0;
        }
    }
    if (is_write && !carried && s->length && !move_across(to, s))
        return s->status = IBV_WC_REM_ACCESS_ERR, s->done = time, 1;
    if (skip && !is_full) ((struct packet *)(ring->bytes + at % RING))->size = 0, at += skip;
    static LINE char aside[sizeof(struct packet) + CARRIED_WRITE]; /* for a target that has not polled in a long time */
    struct packet *p = (struct packet *)(is_full ? aside : ring->bytes + at % RING);
    *p = (struct packet){
        s->due, address, size, s->length, carried, number, qp->v.qp_num, s->wr.imm_data, to->pairs[pair].receives,
        opcode};
    if (is_atomic)
        memcpy(p->data, (uint64_t[]){s->wr.wr.atomic.compare_add, s->wr.wr.atomic.swap}, 16),
            p->immediate = s->reply = reply_cursor++ % KEYS;
    else
        move_packet(s->sge, 0, p, 0);
    if (is_full) return land_until(qp, qp->sent), land(p, self, to), qp->last = s->due, s->done = s->due + FLIGHT, 1;
    if (!needs_receive)
        s->packet = p, s->ring_end = at + size,
        qp->last_landing = carried == s->length || is_atomic ? s->due : qp->last_landing;
    atomic_store_explicit(&ring->written, at + size, memory_order_release);
    for (size_t byte = 0; byte < MIN(size, 2 * SHORT); byte += 64)
        __builtin_prefetch(ring->bytes + (at + size + byte) % RING, 1);
    return qp->last = s->due, s->done = is_ud ? s->due - FLIGHT / 2 : s->due + FLIGHT, 1;
}

static void advance(struct qp *qp, ns time) {
    while (qp->sent < qp->posted && transmit(qp, &qp->entries[qp->sent % qp->cap.max_send_wr], time)) qp->sent++;
}

static void retire(struct qp *qp, ns time) {
    for (struct send *s;
         qp->retired < qp->sent && (s = &qp->entries[qp->retired % qp->cap.max_send_wr])->done <= time;) {
        land_until(qp, ++qp->retired);
        if (!s->status && IS_ATOMIC(s->wr.opcode)) move(s->sge, 0, (char *)&self->replies[s->reply], 8, 1);
        if (!s->status && !qp->all && !(s->wr.send_flags & IBV_SEND_SIGNALED)) continue;
        int opcode = (int[]){IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND,     IBV_WC_SEND,
                             IBV_WC_RDMA_READ,  IBV_WC_COMP_SWAP,  IBV_WC_FETCH_ADD}[s->wr.opcode];
        complete(qp->v.send_cq, (struct ibv_wc){.wr_id = s->wr.wr_id,
                                                .status = s->status,
                                                .opcode = opcode,
                                                .byte_len = s->length,
                                                .qp_num = qp->v.qp_num});
        qp->freed = qp->retired; /* unsignalled slots come back only now */
    }
}

static void deliver(struct packet *p, int from) {
    struct qp *qp = pairs[SLOT(p->to)];
    if (!qp || qp->v.qp_num != p->to || qp->v.state == IBV_QPS_ERR) { /* its receive goes back */
        self->receives[p->receives].claimed -= p->opcode != IBV_WR_RDMA_WRITE && !IS_ATOMIC(p->opcode);
        return;
    }
    if (p->opcode == IBV_WR_RDMA_WRITE || IS_ATOMIC(p->opcode)) return land(p, &fabric->nodes[from], self);
    int is_write = p->opcode == IBV_WR_RDMA_WRITE_WITH_IMM, offset = qp->v.qp_type == IBV_QPT_UD ? 40 : 0;
    if (is_write) move_packet(&(struct ibv_sge){p->address, p->length, 0}, 0, p, 1);
    struct receive *r = &qp->rq->entries[qp->rq->head++ % qp->rq->size];
    size_t room = 0;
    for (int i = 0; i < r->count; i++) room += r->sge[i].length;
    int fits = is_write || offset + p->length <= room, has_immediate = p->opcode != IBV_WR_SEND;
    if (fits && !is_write) move_packet(r->sge, offset, p, 1);
    complete(qp->v.recv_cq, (struct ibv_wc){.wr_id = r->id,
                                            .status = fits ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR,
                                            .opcode = is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
                                            .byte_len = offset + p->length,
                                            .imm_data = p->immediate,
                                            .qp_num = p->to,
                                            .src_qp = p->from,
                                            .wc_flags = has_immediate ? IBV_WC_WITH_IMM : 0,
                                            .slid = lid_of(fabric->nodes[from].pid)});
}

static int poll_cq(struct ibv_cq *queue, int most, struct ibv_wc *out) {
    struct cq *cq = (struct cq *)queue;
    ns time = 0; /* an idle poll reads no clock */
    lock();
    for (int i = 0; cq->head == cq->tail && i < pair_count; i++)
        if (pairs[i] && pairs[i]->retired < pairs[i]->posted)
            advance(pairs[i], time = time ?: now()), retire(pairs[i], time);
    for (int from = 0, count = fabric->count; from < count && cq->tail - cq->head < (unsigned)most; from++) {
        struct ring *ring = &self->from[from];
        uint64_t start = ring->read, at = start, end = atomic_load_explicit(&ring->written, memory_order_acquire);
        for (int taken = 0; at < end && taken < 16; taken++) {
            struct packet *p = (struct packet *)(ring->bytes + at % RING);
            if (!p->size) {
                at += RING - at % RING;
                continue;
            }
            for (unsigned byte = 0; byte < MIN(p->carried, SHORT); byte += 64) __builtin_prefetch(p->data + byte);
            if (p->due > (time = time ?: now())) break;
            deliver(p, from), at += p->size;
        }
        if (at != start) atomic_store_explicit(&ring->read, at, memory_order_release);
    }
    int found = 0;
    while (found < most && cq->head != cq->tail) out[found++] = cq->entries[cq->head++ % cq->size];
    unlock();
    return found;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *wr, struct ibv_send_wr **refused) {
    struct qp *qp = (struct qp *)pair;
    ns time = now();
    int error = 0, is_ud = pair->qp_type == IBV_QPT_UD;
    lock();
    for (counts[DOORBELLS]++; wr; wr = wr->next) {
        size_t length = 0;
        for (int i = 0; i < wr->num_sge; i++) length += wr->sg_list[i].length;
        int is_inline = wr->send_flags & IBV_SEND_INLINE,
            is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
        if (pair->state < IBV_QPS_RTS || wr->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD || wr->num_sge > SGES ||
            (is_ud && !is_send) || (is_send && length > LONGEST_SEND))
            error = EINVAL;
        if (qp->posted - qp->freed == qp->cap.max_send_wr ||
            (is_inline ? length > qp->cap.max_inline_data : wr->num_sge > (int)qp->cap.max_send_sge))
            error = ENOMEM;
        if (error) {
            *refused = wr;
            break;
        }
        struct send *s = &qp->entries[qp->posted++ % qp->cap.max_send_wr];
        s->wr = *wr, s->length = length, s->ready = time + (is_inline || !length ? 0 : FETCH), s->due = 0,
        s->packet = NULL;
        s->status = pair->state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : is_ud && length > MTU ? IBV_WC_LOC_LEN_ERR : 0;
        s->node = is_ud ? ((struct ah *)wr->wr.ud.ah)->node : qp->node;
        if (is_inline)
            move(wr->sg_list, 0, s->data, length, 0), s->sge[0] = (struct ibv_sge){(uintptr_t)s->data, length, 0},
                                                      s->wr.num_sge = 1;
        for (int i = 0; !is_inline && i < wr->num_sge; i++) {
            s->sge[i] = wr->sg_list[i];
            if (!covers(self, s->sge[i].lkey, s->sge[i].addr, s->sge[i].length,
                        wr->opcode >= IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0))
                s->status = IBV_WC_LOC_PROT_ERR;
        }
        counts[REQUESTS]++;
    }
    advance(qp, time);
    unlock();
    spin_until(time + DOORBELL);
    return error;
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused) {
    struct rq *rq = (struct rq *)queue;
    lock();
    for (; wr && rq->tail - rq->head < rq->size && wr->num_sge <= SGES; wr = wr->next) {
        struct receive *r = &rq->entries[rq->tail++ % rq->size];
        r->id = wr->wr_id, r->count = wr->num_sge;
        for (int i = 0; i < r->count; i++) {
            r->sge[i] = wr->sg_list[i];
            if (!covers(self, r->sge[i].lkey, r->sge[i].addr, r->sge[i].length, IBV_ACCESS_LOCAL_WRITE))
                die("a receive outside its registration");
        }
    }
    atomic_store_explicit(&self->receives[rq->index].posted, rq->tail, memory_order_release);
    unlock();
    return wr ? (*refused = wr, ENOMEM) : 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused) {
    return post_srq_recv(&((struct qp *)qp)->rq->v, wr, refused);
}

/* An armed queue wakes its channel after 200 us, whether or not anything has come. */
static int req_notify_cq(struct ibv_cq *cq, int solicited) {
    if (!cq->channel) return 0;
    ((struct channel *)cq->channel)->armed = cq;
    return timerfd_settime(cq->channel->fd, 0, &(struct itimerspec){{0, 0}, {0, 200000}}, 0);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
    uint64_t ticks;
    if (read(channel->fd, &ticks, sizeof ticks) < 0) return -1;
    return *cq = ((struct channel *)channel)->armed, *context = (*cq)->cq_context, 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    eventfd_t one;
    return eventfd_read(context->async_fd, &one) ?: (*event = events[event_head++ % QUEUES], 0);
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct channel *channel = calloc(1, sizeof *channel);
    channel->v = (struct ibv_comp_channel){.context = context, .fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)};
    return &channel->v;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *own, struct ibv_comp_channel *channel,
                             int vector) {
    struct cq *cq = calloc(1, sizeof *cq);
    for (cq->size = 1; cq->size <= (unsigned)entries;) cq->size *= 2;
    cq->v = (struct ibv_cq){.context = context, .channel = channel, .cq_context = own, .cqe = cq->size - 1};
    cq->entries = calloc(cq->size, sizeof *cq->entries);
    return &cq->v;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wish) {
    if (queue_count == QUEUES || wish->attr.max_wr > 32767 || wish->attr.max_sge > SGES) return REFUSE(EINVAL);
    struct rq *rq = calloc(1, sizeof *rq);
    rq->v = (struct ibv_srq){.context = pd->context, .srq_context = wish->srq_context, .pd = pd};
    rq->index = queue_count++, rq->size = MAX(wish->attr.max_wr, 1),
    rq->entries = calloc(rq->size, sizeof *rq->entries);
    return &rq->v;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wish) {
    struct ibv_qp_cap cap = wish->cap;
    if (wish->qp_type != IBV_QPT_RC && wish->qp_type != IBV_QPT_UD) return REFUSE(EOPNOTSUPP);
    int slot = 0;
    while (slot < QUEUES && pairs[slot]) slot++;
    if (slot == QUEUES || cap.max_inline_data > INLINE || cap.max_send_sge > SGES || cap.max_send_wr > 32768)
        return REFUSE(EINVAL);
    struct ibv_srq *rq =
        wish->srq ?: ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {cap.max_recv_wr, cap.max_recv_sge}});
    if (!rq) return NULL;
    spin_until(now() + CREATE_QP);
    struct qp *qp = calloc(1, sizeof *qp);
    cap.max_send_wr = MAX(cap.max_send_wr, 1);
    qp->v = (struct ibv_qp){.context = pd->context,
                            .qp_context = wish->qp_context,
                            .pd = pd,
                            .send_cq = wish->send_cq,
                            .recv_cq = wish->recv_cq,
                            .srq = wish->srq,
                            .qp_num = self->pairs[slot].number ? self->pairs[slot].number + QUEUES : FIRST_QPN + slot,
                            .qp_type = wish->qp_type};
    qp->cap = cap, qp->rq = (struct rq *)rq, qp->all = wish->sq_sig_all,
    qp->entries = calloc(cap.max_send_wr, sizeof *qp->entries);
    lock();
    self->pairs[slot].number = qp->v.qp_num, self->pairs[slot].receives = qp->rq->index,
    self->pairs[slot].state = IBV_QPS_RESET;
    pairs[slot] = qp, pair_count = MAX(pair_count, slot + 1);
    unlock();
    return &qp->v;
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attr, int mask) {
    struct qp *qp = (struct qp *)pair;
    __auto_type shared = &self->pairs[SLOT(pair->qp_num)];
    spin_until(now() + MODIFY_QP);
    if (mask & IBV_QP_AV) qp->node = node_of(attr->ah_attr.dlid), counts[CONNECTIONS]++;
    if (mask & IBV_QP_DEST_QPN) qp->peer = attr->dest_qp_num;
    if (mask & IBV_QP_QKEY) shared->qkey = attr->qkey;
    if (mask & IBV_QP_MIN_RNR_TIMER) { /* 10, 20, 30, 40, 60, 80, 120 us and so on; 0 is the longest */
        int code = attr->min_rnr_timer ?: 32;
        shared->rnr_ns = code == 1 ? 10000 : (code % 2 ? 30000 : 20000) << (code / 2 - 1);
    }
    if (mask & IBV_QP_STATE) shared->state = pair->state = attr->qp_state;
    lock();
    if (mask & IBV_QP_STATE && pair->state == IBV_QPS_ERR) {
        for (uint64_t n = qp->sent; n < qp->posted; n++)
            qp->entries[n % qp->cap.max_send_wr].status = IBV_WC_WR_FLUSH_ERR;
        while (!pair->srq && qp->rq->head < qp->rq->tail)
            complete(pair->recv_cq, (struct ibv_wc){.wr_id = qp->rq->entries[qp->rq->head++ % qp->rq->size].id,
                                                    .status = IBV_WC_WR_FLUSH_ERR,
                                                    .qp_num = pair->qp_num});
        if (pair->srq) {
            events[event_tail++ % QUEUES] =
                (struct ibv_async_event){.element.qp = pair, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED};
            eventfd_write(pair->context->async_fd, 1);
        }
    }
    unlock();
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
    *attr = (struct ibv_qp_attr){.qp_state = qp->state,
                                 .cap = ((struct qp *)qp)->cap,
                                 .dest_qp_num = ((struct qp *)qp)->peer,
                                 .ah_attr.dlid = lid_of(fabric->nodes[((struct qp *)qp)->node].pid)};
    return *init = (struct ibv_qp_init_attr){.cap = attr->cap, .qp_type = qp->qp_type}, 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    lock();
    self->pairs[SLOT(qp->qp_num)].state = IBV_QPS_ERR;
    pairs[SLOT(qp->qp_num)] = NULL;
    unlock();
    free(((struct qp *)qp)->entries);
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, unsigned access) {
    if (access & IBV_ACCESS_ON_DEMAND || iova != (uintptr_t)start) return REFUSE(EOPNOTSUPP);
    ns cost = register_ns + length * pin_ns_per_byte + (access & IBV_ACCESS_RELAXED_ORDERING ? relaxed_ns : 0),
       end = now() + cost;
    struct ibv_mr *mr = NULL;
    lock();
    for (int tries = 0; !mr && tries < KEYS; tries++) {
        uint32_t key = ++key_cursor;
        if (self->keys[key % KEYS].key) continue;
        self->keys[key % KEYS] = (struct key){iova, iova + length, key, access}, counts[REGISTRATIONS]++;
        *(mr = malloc(sizeof *mr)) = (struct ibv_mr){pd->context, pd, start, length, key, key, key};
    }
    unlock();
    spin_until(end);
    return mr ?: REFUSE(ENOMEM);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    struct key *key = &self->keys[mr->lkey % KEYS];
    spin_until(now() + deregister_ns + (key->access & IBV_ACCESS_RELAXED_ORDERING ? relaxed_ns * 0.7 : 0));
    return key->key = 0, free(mr), 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size) {
    int gbit = setting("ADAPTER_GBIT", 100);
    struct ibv_port_attr all = {.state = IBV_PORT_ACTIVE,
                                .max_mtu = IBV_MTU_4096,
                                .active_mtu = IBV_MTU_4096,
                                .gid_tbl_len = 1,
                                .max_msg_sz = 1 << 30,
                                .pkey_tbl_len = 1,
                                .lid = lid_of(self->pid),
                                .sm_lid = 1,
                                .active_width = 2,
                                .phys_state = 5,
                                .active_speed = gbit <= 100   ? 32
                                                : gbit <= 200 ? 64
                                                              : 128,
                                .link_layer = IBV_LINK_LAYER_INFINIBAND};
    return memset(attr, 0, size), memcpy(attr, &all, MIN(size, sizeof all)), 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
    return query_port(context, port, (void *)attr, offsetof(struct ibv_port_attr, port_cap_flags2));
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){.fw_ver = "1",
                                     .node_guid = htobe64(lid_of(getpid())),
                                     .max_mr_size = -1ull,
                                     .page_size_cap = -4096ull,
                                     .max_qp = QUEUES,
                                     .max_qp_wr = 32768,
                                     .max_sge = SGES,
                                     .max_sge_rd = SGES,
                                     .max_cq = QUEUES,
                                     .max_cqe = 1 << 22,
                                     .max_mr = KEYS,
                                     .max_pd = 64,
                                     .max_qp_rd_atom = 16,
                                     .max_qp_init_rd_atom = 16,
                                     .atomic_cap = IBV_ATOMIC_HCA,
                                     .max_ah = 1 << 20,
                                     .max_srq = QUEUES,
                                     .max_srq_wr = 32767,
                                     .max_srq_sge = SGES,
                                     .max_pkeys = 1,
                                     .phys_port_cnt = 1};
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    return *gid = (union ibv_gid){.global = {htobe64(0xfe80ull << 48), htobe64(lid_of(getpid()))}}, 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) { return *pkey = 0xffff, 0; }

static struct ibv_device device = {.node_type = IBV_NODE_CA,
                                   .transport_type = IBV_TRANSPORT_IB,
                                   .name = "model0",
                                   .dev_name = "uverbs0",
                                   .dev_path = "/sys/class/infiniband/model0",
                                   .ibdev_path = "/sys/class/infiniband/model0"};

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[] = {&device, NULL};
    if (count) *count = 1;
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *wanted) {
    if (!fabric) join();
    struct verbs_context *all = calloc(1, sizeof *all + 512) + 512; /* newer headers put more members before it */
    all->sz = sizeof *all, all->query_port = query_port;
    all->context = (struct ibv_context){.device = wanted,
                                        .cmd_fd = -1,
                                        .async_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE),
                                        .num_comp_vectors = 1,
                                        .abi_compat = __VERBS_ABI_IS_EXTENDED,
                                        .ops = {.poll_cq = poll_cq,
                                                .req_notify_cq = req_notify_cq,
                                                .post_srq_recv = post_srq_recv,
                                                .post_send = post_send,
                                                .post_recv = post_recv}};
    return &all->context;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    return pd->context = context, pd;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
    struct ah *ah = calloc(1, sizeof *ah);
    return ah->v = (struct ibv_ah){pd->context, pd, 0}, ah->node = node_of(attr->dlid), &ah->v;
}

void ibv_free_device_list(struct ibv_device **list) {}

const char *ibv_get_device_name(struct ibv_device *it) { return it->name; }

__be64 ibv_get_device_guid(struct ibv_device *it) { return htobe64(lid_of(getpid())); }

int ibv_get_device_index(struct ibv_device *it) { return 0; }

int ibv_close_device(struct ibv_context *context) { return close(context->async_fd); }

int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }

int ibv_destroy_ah(struct ibv_ah *ah) { return free(ah), 0; }

int ibv_destroy_cq(struct ibv_cq *cq) { return 0; }

int ibv_destroy_srq(struct ibv_srq *srq) { return 0; }

int ibv_fork_init(void) { return 0; }

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) { return errno = EOPNOTSUPP; }

int ibv_query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed) { return errno = EOPNOTSUPP; }

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
    return REFUSE(EOPNOTSUPP);
}

/* It is no vendor's adapter, so their direct libraries must leave it alone. */
_Bool mlx5dv_is_supported(struct ibv_device *it) { return 0; }

struct ibv_context *mlx5dv_open_device(struct ibv_device *it, void *attr) { return REFUSE(EOPNOTSUPP); }

int efadv_query_device(struct ibv_context *context, void *attr, uint32_t size) { return EOPNOTSUPP; }
