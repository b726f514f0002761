/* Calls a function that rmpi lacks. With an argument it asks for the error. */
#include "require.h"

int main(int argc, char **argv) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    char port[MPI_MAX_PORT_NAME];
    MPI_Init(&argc, &argv);
    if (argc > 1) MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int code = MPI_Open_port(MPI_INFO_NULL, port);
    REQUIRE(code == MPI_ERR_UNSUPPORTED_OPERATION);
    MPI_Error_string(code, text, &length);
    puts(text);
    return MPI_Finalize();
}
