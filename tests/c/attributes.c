/* Attributes, names, info objects, a program's own errors, and handles as numbers. */
#include "check.h"

static int deleted, handled_code;
static MPI_Comm handled_comm;

static int copy_next(MPI_Comm comm, int key, void *state, void *value, void *copy, int *flag) {
    (void)comm, (void)key;
    *(char **)copy = (char *)value + *(int *)state;
    *flag = 1;
    return MPI_SUCCESS;
}

static int count_deletion(MPI_Comm comm, int key, void *value, void *state) {
    (void)key, (void)state;
    deleted += *(char *)value;
    /* A callback may communicate. */
    return MPI_Barrier(comm);
}

static void attributes(void) {
    static char values[] = {1, 10, 100};
    int one = 1, key, old_key, flag, *predefined;
    char *value;
    MPI_Comm first, second;
    MPI_Datatype type, twin;
    MPI_Comm_create_keyval(copy_next, count_deletion, &key, &one);
    MPI_Keyval_create(MPI_NULL_COPY_FN, MPI_NULL_DELETE_FN, &old_key, NULL);
    MPI_Comm_dup(WORLD, &first);
    MPI_Comm_set_attr(first, key, &values[0]);
    MPI_Comm_set_attr(first, key, &values[1]);
    MPI_Attr_put(first, old_key, values);
    EXPECT(deleted, 1);
    MPI_Comm_dup(first, &second);
    MPI_Comm_get_attr(second, key, &value, &flag);
    EXPECT(flag && value == &values[2], 1);
    MPI_Attr_get(second, old_key, &value, &flag);
    EXPECT(flag, 0);
    MPI_Attr_delete(first, old_key);
    MPI_Keyval_free(&old_key);
    MPI_Comm_delete_attr(first, key);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &values[0]);
    MPI_Comm_free_keyval(&key);
    MPI_Comm_free(&first);
    MPI_Comm_disconnect(&second);
    EXPECT(deleted == 111 && key == MPI_KEYVAL_INVALID, 1);

    MPI_Type_create_keyval(MPI_TYPE_DUP_FN, MPI_TYPE_NULL_DELETE_FN, &key, NULL);
    MPI_Type_dup(MPI_INT, &type);
    MPI_Type_set_attr(type, key, values);
    MPI_Type_dup(type, &twin);
    MPI_Type_delete_attr(type, key);
    MPI_Type_get_attr(twin, key, &value, &flag);
    EXPECT(flag && value == values, 1);
    MPI_Type_free(&type);
    MPI_Type_free(&twin);
    MPI_Type_free_keyval(&key);

    MPI_Comm_get_attr(WORLD, MPI_IO, &predefined, &flag);
    EXPECT(flag && *predefined == MPI_ANY_SOURCE, 1);
    MPI_Comm_get_attr(WORLD, MPI_APPNUM, &predefined, &flag);
    EXPECT(flag && *predefined == 0, 1);
}

static void names(void) {
    char name[MPI_MAX_OBJECT_NAME];
    int length;
    MPI_Comm_get_name(WORLD, name, &length);
    EXPECT(strcmp(name, "MPI_COMM_WORLD"), 0);
    MPI_Comm_set_name(WORLD, "caf\xe9");
    MPI_Comm_get_name(WORLD, name, &length);
    EXPECT(strcmp(name, "caf\xe9") == 0 && length == 4, 1);
    MPI_Type_get_name(MPI_DOUBLE_PRECISION, name, &length);
    EXPECT(strcmp(name, "MPI_DOUBLE_PRECISION"), 0);
}

/* `info` was made before MPI_Init. */
static void infos(MPI_Info info) {
    char text[MPI_MAX_INFO_VAL];
    int keys, length = 3, flag;
    MPI_Info copy;
    MPI_Comm comm;
    MPI_Info_set(info, "second", "value");
    MPI_Info_dup(info, &copy);
    MPI_Info_delete(info, "first");
    MPI_Info_get_nthkey(copy, 1, text);
    MPI_Info_get_nkeys(info, &keys);
    EXPECT(strcmp(text, "second") == 0 && keys == 1, 1);
    MPI_Info_get_string(info, "second", &length, text, &flag);
    EXPECT(flag && length == 6 && strcmp(text, "va") == 0, 1);
    MPI_Info_get(copy, "first", 10, text, &flag);
    EXPECT(flag && strcmp(text, "1") == 0, 1);
    MPI_Info_get_valuelen(info, "first", &length, &flag);
    EXPECT(flag, 0);
    FAILS(MPI_Info_delete(info, "first"), MPI_ERR_INFO_NOKEY);
    MPI_Comm_dup_with_info(WORLD, info, &comm);
    MPI_Comm_set_info(comm, copy);
    MPI_Info_free(&copy);
    MPI_Comm_get_info(comm, &copy);
    MPI_Info_get_valuelen(copy, "second", &length, &flag);
    EXPECT(flag, 0);
    MPI_Comm_free(&comm);
    EXPECT(MPI_Info_create_env(0, NULL, &copy) + MPI_Get_hw_resource_info(&copy) + MPI_Info_free(&copy), 0);
    MPI_Abi_get_info(&copy);
    MPI_Info_get(copy, "mpi_aint_size", 10, text, &flag);
    EXPECT(flag && strcmp(text, "8") == 0, 1);
}

static void handle(MPI_Comm *comm, int *code, ...) {
    handled_comm = *comm;
    handled_code = *code;
}

static void errors(void) {
    char text[MPI_MAX_ERROR_STRING];
    int class, code, length, flag, *last, data[2] = {0};
    MPI_Errhandler handler;
    MPI_Request request;
    MPI_Comm comm;
    MPI_Add_error_class(&class);
    MPI_Add_error_code(class, &code);
    MPI_Add_error_string(code, "our own");
    MPI_Error_string(code, text, &length);
    MPI_Comm_get_attr(WORLD, MPI_LASTUSEDCODE, &last, &flag);
    EXPECT(class_of(code) == class && strcmp(text, "our own") == 0 && *last >= class, 1);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_errhandler(handle, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    EXPECT(MPI_Comm_call_errhandler(comm, code), MPI_SUCCESS);
    EXPECT(handled_code == code && handled_comm == comm, 1);
    MPI_Send(data, 1, MPI_INT, size, 0, comm);
    FAILS(handled_code, MPI_ERR_RANK);
    MPI_Irecv(&length, 1, MPI_INT, rank, 0, comm, &request);
    MPI_Send(data, 2, MPI_INT, rank, 0, comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    FAILS(handled_code, MPI_ERR_TRUNCATE);
    MPI_Comm_free(&comm);
    EXPECT(MPI_Remove_error_string(code) || MPI_Remove_error_code(code) || MPI_Remove_error_class(class), 0);
}

#define COMES_BACK(kind, handle) EXPECT(MPI_##kind##_fromint(MPI_##kind##_toint(handle)) == handle, 1)

static void numbers(MPI_Info info) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    EXPECT(MPI_Comm_toint(WORLD), (intptr_t)WORLD);
    COMES_BACK(Comm, comm);
    COMES_BACK(Info, info);
    COMES_BACK(Errhandler, MPI_ERRORS_RETURN);
    COMES_BACK(File, MPI_FILE_NULL);
    COMES_BACK(Group, MPI_GROUP_EMPTY);
    COMES_BACK(Message, MPI_MESSAGE_NO_PROC);
    COMES_BACK(Op, MPI_SUM);
    COMES_BACK(Request, MPI_REQUEST_NULL);
    COMES_BACK(Session, MPI_SESSION_NULL);
    COMES_BACK(Type, MPI_INT);
    COMES_BACK(Win, MPI_WIN_NULL);
    MPI_Comm_free(&comm);
}

int main(void) {
    MPI_Info info;
    int is_main;
    MPI_Info_create(&info);
    MPI_Info_set(info, "first", "1");
    MPI_Init(NULL, NULL);
    begin();
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Is_thread_main(&is_main);
    EXPECT(is_main, 1);
    attributes();
    names();
    infos(info);
    errors();
    numbers(info);
    /* MPI_Finalize deletes the attributes of MPI_COMM_SELF. */
    return end() || deleted != 112;
}
