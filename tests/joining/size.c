/* Prints its name and the size of its job. `size early COMMAND` runs that before MPI_Init, and `size late COMMAND` after. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int size;
    const char *name = argc > 1 ? argv[1] : "size";
    if (!strcmp(name, "early") && system(argv[2])) return 3;
    MPI_Init(&argc, &argv);
    if (!strcmp(name, "late") && system(argv[2])) return 3;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("%s %d\n", name, size);
    MPI_Finalize();
}
