/* Bad arguments give the standard's error classes. */
#include "check.h"

int main(void) {
    int data[2] = {0}, length;
    char text[MPI_MAX_ERROR_STRING];
    MPI_Errhandler handler;
    MPI_Datatype loose;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Comm twin, world = WORLD;
    MPI_Init(NULL, NULL);
    begin();
    MPI_Comm_get_errhandler(WORLD, &handler);
    EXPECT(handler == MPI_ERRORS_ARE_FATAL, 1);
    MPI_Errhandler_free(&handler);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_dup(WORLD, &twin);
    MPI_Type_contiguous(2, MPI_INT, &loose);

    FAILS(MPI_Send(data, 1, MPI_INT, size, 0, twin), MPI_ERR_RANK);
    FAILS(MPI_Send(data, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD), MPI_ERR_RANK);
    FAILS(MPI_Send(data, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD), MPI_ERR_TAG);
    FAILS(MPI_Recv(data, 1, MPI_INT, 0, -7, WORLD, statuses), MPI_ERR_TAG);
    FAILS(MPI_Send(data, -1, MPI_INT, 0, 0, WORLD), MPI_ERR_COUNT);
    FAILS(MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Send(data, 1, MPI_DATATYPE_NULL, 0, 0, WORLD), MPI_ERR_TYPE);
    FAILS(MPI_Send(data, 1, loose, 0, 0, WORLD), MPI_ERR_TYPE);
    FAILS(MPI_Barrier(MPI_COMM_NULL), MPI_ERR_COMM);
    FAILS(MPI_Comm_free(&world), MPI_ERR_COMM);
    FAILS(MPI_Comm_rank(WORLD, NULL), MPI_ERR_ARG);
    FAILS(MPI_Bcast(data, 1, MPI_INT, size, WORLD), MPI_ERR_ROOT);
    FAILS(MPI_Allreduce(data, data + 1, 1, MPI_INT, MPI_OP_NULL, WORLD), MPI_ERR_OP);
    FAILS(MPI_Allreduce(data, data + 1, 1, MPI_FLOAT, MPI_BAND, WORLD), MPI_ERR_OP);
    FAILS(MPI_Group_size(MPI_GROUP_NULL, &length), MPI_ERR_GROUP);
    FAILS(MPI_Cartdim_get(WORLD, &length), MPI_ERR_TOPOLOGY);
    requests[0] = MPI_REQUEST_NULL;
    FAILS(MPI_Cancel(requests), MPI_ERR_REQUEST);
    data[0] = 4;
    FAILS(MPI_Dims_create(6, 2, data), MPI_ERR_DIMS);

    MPI_Isend(data, 2, MPI_INT, rank, 0, WORLD, &requests[0]);
    MPI_Irecv(&length, 1, MPI_INT, rank, 0, WORLD, &requests[1]);
    FAILS(MPI_Waitall(2, requests, statuses), MPI_ERR_IN_STATUS);
    FAILS(statuses[1].MPI_ERROR, MPI_ERR_TRUNCATE);
    MPI_Error_string(MPI_ERR_TRUNCATE, text, &length);
    EXPECT(length > 0 && length == (int)strlen(text), 1);
    return end();
}
