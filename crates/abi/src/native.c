/* What needs C: line buffering, a call's return address, and some reductions.
 *
 * Those are the predefined ones on types that Rust lacks: long double, pairs that have one or have an index that is no int, and
 * complex numbers. They have the form of a user's operation, and are run like one. */
#include <complex.h>
#include <mpi.h>
#include <stddef.h>
#include <stdio.h>
#include <unwind.h>

#define ELEMENTWISE(name, T, result)                                         \
    static void name(void *in, void *inout, int *count, MPI_Datatype *type) { \
        (void)type;                                                          \
        for (int i = 0; i < *count; i++) {                                   \
            T a = ((T *)in)[i], b = ((T *)inout)[i];                         \
            ((T *)inout)[i] = result;                                        \
        }                                                                    \
    }
#define ARITHMETIC(name, T) ELEMENTWISE(name##_sum, T, a + b) ELEMENTWISE(name##_prod, T, a * b)
#define LOCATING(name, T, I)                                                                               \
    typedef struct { T value; I index; } name;                                                             \
    ELEMENTWISE(name##_min, name, (a.value < b.value || (a.value == b.value && a.index < b.index) ? a : b)) \
    ELEMENTWISE(name##_max, name, (a.value > b.value || (a.value == b.value && a.index < b.index) ? a : b))

ARITHMETIC(wide, long double)
ELEMENTWISE(wide_min, long double, a < b || a != a ? a : b)
ELEMENTWISE(wide_max, long double, a > b || a != a ? a : b)
ARITHMETIC(float_complex, float complex)
ARITHMETIC(double_complex, double complex)
ARITHMETIC(wide_complex, long double complex)
LOCATING(wide_int, long double, int)
LOCATING(short_int, short, int)
LOCATING(two_floats, float, float)
LOCATING(two_doubles, double, double)

MPI_User_function *rmpi_native_reduction(MPI_Op op, MPI_Datatype type) {
#define SUMS(name) (op == MPI_SUM ? name##_sum : op == MPI_PROD ? name##_prod : NULL)
#define LOCATES(name) (op == MPI_MINLOC ? name##_min : op == MPI_MAXLOC ? name##_max : NULL)
    if (type == MPI_LONG_DOUBLE) return op == MPI_MIN ? wide_min : op == MPI_MAX ? wide_max : SUMS(wide);
    if (type == MPI_C_FLOAT_COMPLEX || type == MPI_CXX_FLOAT_COMPLEX) return SUMS(float_complex);
    if (type == MPI_C_DOUBLE_COMPLEX || type == MPI_CXX_DOUBLE_COMPLEX) return SUMS(double_complex);
    if (type == MPI_C_LONG_DOUBLE_COMPLEX || type == MPI_CXX_LONG_DOUBLE_COMPLEX) return SUMS(wide_complex);
    if (type == MPI_COMPLEX || type == MPI_COMPLEX8) return SUMS(float_complex);
    if (type == MPI_DOUBLE_COMPLEX || type == MPI_COMPLEX16) return SUMS(double_complex);
    if (type == MPI_LONG_DOUBLE_INT) return LOCATES(wide_int);
    if (type == MPI_SHORT_INT) return LOCATES(short_int); /* For accumulates, which take its gap too. */
    if (type == MPI_2REAL) return LOCATES(two_floats);
    if (type == MPI_2DOUBLE_PRECISION) return LOCATES(two_doubles);
    return NULL;
}

/* A rank's output is a pipe, where the C library would hold lines back until the program ends. */
void rmpi_buffer_lines(void) {
    fflush(stdout);
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
}

/* The linker puts these at the start of this library, and at the end of its code. */
extern const char __ehdr_start[] __attribute__((visibility("hidden"))), _etext[] __attribute__((visibility("hidden")));

struct search {
    int (*goes_on)(_Unwind_Ptr address, void *state);
    void *state;
};

static _Unwind_Reason_Code visit(struct _Unwind_Context *frame, void *data) {
    const struct search *search = data;
    _Unwind_Ptr address = _Unwind_GetIP(frame);
    int is_inside = address >= (_Unwind_Ptr)__ehdr_start && address < (_Unwind_Ptr)_etext;
    return is_inside || search->goes_on(address, search->state) ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Shows the return addresses outside this library, the innermost first. */
void rmpi_walk_callers(int (*goes_on)(_Unwind_Ptr, void *), void *state) {
    _Unwind_Backtrace(visit, &(struct search){goes_on, state});
}

_Static_assert(sizeof(long double) == 16 && sizeof(long) == 8, "the table of predefined types assumes these sizes");
