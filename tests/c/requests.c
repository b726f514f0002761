/* Every way to send and receive, and the requests that are more than a send or a receive. */
#include "check.h"

enum { LONG = 100000 };
static int out[LONG], in[LONG];
#define IGNORE MPI_STATUS_IGNORE

static count_t count_of(MPI_Status *status) {
    count_t count;
    MPI_Get_count(status, MPI_INT, &count);
    return count;
}

static void modes(void) {
    MPI_Request requests[14];
    for (int tag = 0; tag < 8; tag++) MPI_Irecv(&in[tag], 1, MPI_INT, previous, tag, WORLD, &requests[tag]);
    MPI_Barrier(WORLD);
    MPI_Send(&out[0], 1, MPI_INT, next, 0, WORLD);
    MPI_Ssend(&out[1], 1, MPI_INT, next, 1, WORLD);
    MPI_Rsend(&out[2], 1, MPI_INT, next, 2, WORLD);
    MPI_Bsend(&out[3], 1, MPI_INT, next, 3, WORLD);
    MPI_Isend(&out[4], 1, MPI_INT, next, 4, WORLD, &requests[8]);
    MPI_Issend(&out[5], 1, MPI_INT, next, 5, WORLD, &requests[9]);
    MPI_Irsend(&out[6], 1, MPI_INT, next, 6, WORLD, &requests[10]);
    MPI_Ibsend(&out[7], 1, MPI_INT, next, 7, WORLD, &requests[11]);
    in[9] = rank;
    MPI_Isendrecv(&out[8], 1, MPI_INT, next, 8, &in[8], 1, MPI_INT, previous, 8, WORLD, &requests[12]);
    MPI_Isendrecv_replace(&in[9], 1, MPI_INT, next, 9, previous, 9, WORLD, &requests[13]);
    for (int i = 0, index; i < 14; i++) MPI_Waitany(14, requests, &index, IGNORE);
    MPI_Sendrecv(&out[10], 1, MPI_INT, next, 0, &in[10], 1, MPI_INT, previous, 0, WORLD, IGNORE);
    for (int tag = 0; tag <= 10; tag++) EXPECT(in[tag], previous + (tag == 9 ? 0 : tag));
    MPI_Sendrecv_replace(in, 1, MPI_INT, previous, 0, next, 0, WORLD, IGNORE);
    EXPECT(in[0], rank);
}

/* A null or inactive request gives the empty status, whose error field is MPI_SUCCESS. */
static void empty(MPI_Request request) {
    MPI_Status statuses[5];
    int flag, index;
    memset(statuses, 1, sizeof statuses);
    MPI_Wait(&request, &statuses[0]);
    MPI_Test(&request, &flag, &statuses[1]);
    MPI_Waitany(1, &request, &index, &statuses[2]);
    MPI_Waitall(1, &request, &statuses[3]);
    MPI_Request_get_status_any(1, &request, &index, &flag, &statuses[4]);
    for (int i = 0; i < 5; i++) {
        EXPECT(statuses[i].MPI_TAG, MPI_ANY_TAG);
        EXPECT(statuses[i].MPI_ERROR, MPI_SUCCESS);
    }
}

static void persistent(void) {
    MPI_Request requests[8];
    MPI_Status status;
    int flag, index;
    for (int tag = 0; tag < 4; tag++) MPI_Recv_init(&in[tag], 1, MPI_INT, previous, tag, WORLD, &requests[tag]);
    MPI_Send_init(&in[4], 1, MPI_INT, next, 0, WORLD, &requests[4]);
    MPI_Ssend_init(&in[4], 1, MPI_INT, next, 1, WORLD, &requests[5]);
    MPI_Rsend_init(&in[4], 1, MPI_INT, next, 2, WORLD, &requests[6]);
    MPI_Bsend_init(&in[4], 1, MPI_INT, next, 3, WORLD, &requests[7]);
    empty(MPI_REQUEST_NULL);
    empty(requests[0]);
    MPI_Waitany(8, requests, &index, IGNORE);
    EXPECT(index, MPI_UNDEFINED);
    MPI_Start(&requests[0]);
    MPI_Cancel(&requests[0]);
    MPI_Wait(&requests[0], &status);
    MPI_Test_cancelled(&status, &flag);
    EXPECT(flag, 1);
    for (int round = 0; round < 3; round++) {
        in[4] = round + rank;
        MPI_Startall(4, requests);
        MPI_Barrier(WORLD);
        MPI_Startall(4, requests + 4);
        MPI_Waitall(8, requests, MPI_STATUSES_IGNORE);
        EXPECT(in[0] + in[1] + in[2] + in[3], 4 * (round + previous));
    }
    MPI_Wait(&requests[0], &status);
    EXPECT(status.MPI_TAG == MPI_ANY_TAG && requests[0] != MPI_REQUEST_NULL, 1);
    for (int i = 0; i < 8; i++) MPI_Request_free(&requests[i]);
}

/* Every rank sends a long message before it receives one. */
static void buffered(void *memory, count_t bytes) {
    MPI_Request request;
    MPI_Comm comm;
    void *detached;
    count_t detached_bytes;
    MPI_Bsend(out, LONG, MPI_INT, next, 0, WORLD);
    MPI_Buffer_iflush(&request);
    MPI_Recv(in, LONG, MPI_INT, previous, 0, WORLD, IGNORE);
    MPI_Wait(&request, IGNORE);
    MPI_Buffer_flush();
    EXPECT(in[LONG - 1], previous + LONG - 1);
    MPI_Buffer_detach(&detached, &detached_bytes);
    EXPECT(detached == memory && detached_bytes == bytes, 1);

    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Comm_attach_buffer(comm, memory, 1000);
    FAILS(MPI_Bsend(out, LONG, MPI_INT, next, 0, comm), MPI_ERR_BUFFER);
    MPI_Comm_detach_buffer(comm, &detached, &detached_bytes);
    MPI_Comm_attach_buffer(comm, MPI_BUFFER_AUTOMATIC, 0);
    for (int i = 0; i < 3; i++) MPI_Bsend(out + i, LONG - 3, MPI_INT, next, 0, comm);
    MPI_Comm_iflush_buffer(comm, &request);
    for (int i = 0; i < 3; i++) MPI_Recv(in, LONG, MPI_INT, previous, 0, comm, IGNORE);
    MPI_Wait(&request, IGNORE);
    MPI_Comm_flush_buffer(comm);
    EXPECT(in[0], previous + 2);
    MPI_Comm_detach_buffer(comm, &detached, &detached_bytes);
    EXPECT(detached == MPI_BUFFER_AUTOMATIC, 1);
    MPI_Comm_free(&comm);
}

/* A receive passes over the message that a matched probe has found. */
static void matched(int count) {
    MPI_Request sends[3], request;
    MPI_Message first, second;
    MPI_Status status;
    int flag = 0;
    for (int i = 0; i < 3; i++) MPI_Isend(out + i, count, MPI_INT, next, 5, WORLD, &sends[i]);
    MPI_Mprobe(previous, MPI_ANY_TAG, WORLD, &first, &status);
    EXPECT(count_of(&status), count);
    while (!flag) MPI_Improbe(MPI_ANY_SOURCE, 5, WORLD, &flag, &second, IGNORE);
    MPI_Recv(in, count, MPI_INT, previous, 5, WORLD, IGNORE);
    EXPECT(in[count - 1], previous + count + 1);
    MPI_Imrecv(in, count, MPI_INT, &second, &request);
    MPI_Wait(&request, IGNORE);
    EXPECT(in[count - 1], previous + count);
    MPI_Mrecv(in, count, MPI_INT, &first, &status);
    EXPECT(in[count - 1], previous + count - 1);
    EXPECT(status.MPI_SOURCE == previous && status.MPI_TAG == 5 && first == MPI_MESSAGE_NULL, 1);
    MPI_Waitall(3, sends, MPI_STATUSES_IGNORE);
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &first, &status);
    EXPECT(first == MPI_MESSAGE_NO_PROC, 1);
    MPI_Mrecv(in, 1, MPI_INT, &first, &status);
    EXPECT(status.MPI_SOURCE, MPI_PROC_NULL);
}

static void inspected(void) {
    MPI_Request requests[2] = {MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    int flag, index, done;
    MPI_Irecv(in, 5, MPI_INT, 0, 3, MPI_COMM_SELF, &requests[1]);
    MPI_Request_get_status_all(2, requests, &flag, statuses);
    EXPECT(flag, 0);
    MPI_Send(out, 2, MPI_INT, 0, 3, MPI_COMM_SELF);
    while (!flag) MPI_Request_get_status(requests[1], &flag, statuses);
    MPI_Request_get_status_any(2, requests, &index, &flag, statuses);
    EXPECT(flag && index == 1 && statuses[0].MPI_TAG == 3, 1);
    MPI_Request_get_status_some(2, requests, &done, &index, statuses);
    EXPECT(done == 1 && index == 1, 1);
    MPI_Wait(&requests[1], &statuses[1]);
    EXPECT(count_of(&statuses[1]), 2);
}

static int query(void *calls, MPI_Status *status) {
    ((int *)calls)[0]++;
    MPI_Status_set_source(status, 7);
    MPI_Status_set_tag(status, 8);
    MPI_Status_set_cancelled(status, 0);
    return MPI_Status_set_elements(status, MPI_INT, 9);
}

static int release(void *calls) {
    ((int *)calls)[1]++;
    return MPI_SUCCESS;
}

static int cancel(void *calls, int is_complete) {
    ((int *)calls)[2] += 1 + is_complete;
    return MPI_SUCCESS;
}

static void generalized(void) {
    MPI_Request request, copy;
    MPI_Status status;
    MPI_Count elements;
    int calls[3] = {0}, flag, source, tag, error;
    MPI_Grequest_start(query, release, cancel, calls, &request);
    MPI_Test(&request, &flag, &status);
    MPI_Cancel(&request);
    EXPECT(flag == 0 && calls[0] == 0 && calls[2] == 1, 1);
    MPI_Grequest_complete(request);
    MPI_Wait(&request, &status);
    MPI_Status_set_error(&status, 6);
    MPI_Status_get_source(&status, &source);
    MPI_Status_get_tag(&status, &tag);
    MPI_Status_get_error(&status, &error);
    EXPECT(source == 7 && tag == 8 && error == 6 && count_of(&status) == 9 && calls[1] == 1, 1);
    MPI_Grequest_start(query, release, cancel, calls, &request);
    copy = request;
    MPI_Request_free(&request);
    MPI_Grequest_complete(copy);
    EXPECT(calls[1], 2);
    MPI_Status_set_elements_x(&status, MPI_INT, 5000000000);
    MPI_Get_elements_x(&status, MPI_INT, &elements);
    EXPECT(elements, 5000000000);
}

int main(void) {
    static char memory[2 * sizeof out];
    MPI_Init(NULL, NULL);
    begin();
    for (int i = 0; i < LONG; i++) out[i] = rank + i;
    MPI_Buffer_attach(memory, sizeof memory);
    modes();
    persistent();
    buffered(memory, sizeof memory);
    /* The smallest message, one that comes in fragments, and a rendezvous. */
    matched(1);
    matched(20000);
    matched(LONG - 2);
    inspected();
    generalized();
    return end();
}
