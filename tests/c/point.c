/* Point to point, round a ring. */
#include "check.h"

static int count_of(MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static void blocking(void) {
    int out[3] = {rank, 1, 2}, in[4], flag;
    MPI_Status status;
    MPI_Request request;
    MPI_Sendrecv(out, 3, MPI_INT, next, 1, in, 4, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    EXPECT(in[0] == previous && status.MPI_SOURCE == previous && status.MPI_TAG == 1, 1);
    EXPECT(count_of(&status, MPI_INT), 3);
    EXPECT(count_of(&status, MPI_DOUBLE), MPI_UNDEFINED);
    MPI_Barrier(WORLD);
    MPI_Sendrecv_replace(out, 3, MPI_INT, previous, 2, next, 2, WORLD, MPI_STATUS_IGNORE);
    EXPECT(out[0], next);
    for (int mode = 0; mode < 3; mode++) {
        MPI_Irecv(in, 1, MPI_INT, previous, 3, WORLD, &request);
        MPI_Barrier(WORLD);
        if (mode == 0) MPI_Send(&mode, 1, MPI_INT, next, 3, WORLD);
        if (mode == 1) MPI_Ssend(&mode, 1, MPI_INT, next, 3, WORLD);
        if (mode == 2) MPI_Rsend(&mode, 1, MPI_INT, next, 3, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EXPECT(in[0] == mode && request == MPI_REQUEST_NULL, 1);
    }
    MPI_Issend(out, 2, MPI_INT, next, 4, WORLD, &request);
    MPI_Test(&request, &flag, &status);
    EXPECT(flag, 0);
    MPI_Barrier(WORLD);
    MPI_Probe(MPI_ANY_SOURCE, 4, WORLD, &status);
    EXPECT(count_of(&status, MPI_INT), 2);
    MPI_Iprobe(previous, 99, WORLD, &flag, &status);
    EXPECT(flag, 0);
    MPI_Recv(in, 4, MPI_INT, previous, 4, WORLD, &status);
    do MPI_Test(&request, &flag, &status); while (!flag);

    MPI_Send(out, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Recv(in, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    EXPECT(status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG && count_of(&status, MPI_INT) == 0, 1);
    MPI_Iprobe(MPI_PROC_NULL, 0, WORLD, &flag, &status);
    EXPECT(flag, 1);
}

static void families(void) {
    for (int way = 0; way < 6; way++) {
        int in[2] = {0}, indices[4], done = 0, flag = 0, count = 0;
        MPI_Request requests[4] = {MPI_REQUEST_NULL};
        MPI_Status statuses[4];
        MPI_Irecv(in, 2, MPI_INT, previous, way, WORLD, &requests[1]);
        MPI_Isend(&rank, 1, MPI_INT, next, way, WORLD, &requests[2]);
        MPI_Isend(&rank, 1, MPI_INT, MPI_PROC_NULL, way, WORLD, &requests[3]);
        while (done < 3) {
            if (way == 0) MPI_Waitall(4, requests, statuses), done = 3;
            if (way == 1) MPI_Testall(4, requests, &flag, MPI_STATUSES_IGNORE), done = 3 * flag;
            if (way == 2) MPI_Waitany(4, requests, indices, statuses), done++;
            if (way == 3) MPI_Testany(4, requests, indices, &flag, statuses), done += flag;
            if (way == 4) MPI_Waitsome(4, requests, &count, indices, statuses), done += count;
            if (way == 5) MPI_Testsome(4, requests, &count, indices, statuses), done += count;
        }
        EXPECT(in[0] == previous && (way > 0 || statuses[1].MPI_SOURCE == previous), 1);
        MPI_Waitany(4, requests, indices, statuses);
        MPI_Testsome(4, requests, &count, indices + 1, statuses);
        EXPECT(indices[0] == MPI_UNDEFINED && count == MPI_UNDEFINED, 1);
    }
}

static void giving_up(void) {
    static double out[100000], in[100000];
    int flag;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(in, 1, MPI_DOUBLE, previous, 50, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    EXPECT(flag, 1);
    out[99999] = rank;
    MPI_Isend(out, 100000, MPI_DOUBLE, next, 51, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Recv(in, 100000, MPI_DOUBLE, previous, 51, WORLD, &status);
    MPI_Test_cancelled(&status, &flag);
    EXPECT(in[99999] == previous && !flag, 1);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    begin();
    blocking();
    families();
    giving_up();
    return end();
}
