! One program in three styles: with MPIF_H, with USE_MPI, or else with the module mpi_f08.
#if defined(MPIF_H)
#define USE_BINDINGS include 'mpif.h'
#elif defined(USE_MPI)
#define USE_BINDINGS use mpi
#else
#define USE_BINDINGS use mpi_f08
#define F08
#endif

#ifdef F08
#define HANDLE(kind) type(kind)
#define STATUS(name) type(MPI_Status) :: name
#define FIELD(status, field) status%field
#else
#define HANDLE(kind) integer
#define STATUS(name) integer :: name(MPI_STATUS_SIZE)
#define FIELD(status, field) status(field)
#endif

module bindings
  USE_BINDINGS
end module

module checks
  use bindings
  use, intrinsic :: iso_c_binding
  implicit none
  integer :: rank, ranks, next, previous, e, deleted = 0, handled = 0
contains
  subroutine expect(is_true, what)
    logical, intent(in) :: is_true
    character(*), intent(in) :: what
    if (.not. is_true) error stop what
  end subroutine

#ifdef F08
  subroutine add(from, to, count, datatype)
    type(c_ptr), value :: from, to
    integer, pointer :: in(:), inout(:)
#else
  subroutine add(in, inout, count, datatype)
    integer :: in(*), inout(*)
#endif
    integer :: count
    HANDLE(MPI_Datatype) :: datatype
#ifdef F08
    call c_f_pointer(from, in, [count])
    call c_f_pointer(to, inout, [count])
#endif
    call expect(datatype == MPI_INTEGER, 'the datatype of an operation')
    inout(1:count) = inout(1:count) + in(1:count)
  end subroutine

  subroutine reductions()
    HANDLE(MPI_Op) :: op
    integer :: values(2)
    values = [1, rank]
    call MPI_Op_create(add, .true., op, e)
    call MPI_Allreduce(MPI_IN_PLACE, values, 2, MPI_INTEGER, op, MPI_COMM_WORLD, e)
    call expect(all(values == [ranks, ranks * (ranks - 1) / 2]), 'an operation')
    call MPI_Op_free(op, e)
    call expect(op == MPI_OP_NULL, 'a freed operation')
  end subroutine

  subroutine copy(comm, key, state, old, new, flag, error)
    HANDLE(MPI_Comm) :: comm
    integer :: key, error
    integer(MPI_ADDRESS_KIND) :: state, old, new
    logical :: flag
    new = old + state
    flag = comm == MPI_COMM_WORLD
    error = MPI_SUCCESS
  end subroutine

  subroutine delete(comm, key, value, state, error)
    HANDLE(MPI_Comm) :: comm
    integer :: key, error
    integer(MPI_ADDRESS_KIND) :: value, state
    deleted = int(value)
    error = MPI_SUCCESS
  end subroutine

  subroutine attributes()
    HANDLE(MPI_Comm) :: comm
    integer :: key
    integer(MPI_ADDRESS_KIND) :: value, state = 2
    logical :: flag
    call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, flag, e)
    call expect(flag .and. value == huge(key), 'the largest tag')
    call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_IO, value, flag, e)
    call expect(flag .and. value == MPI_ANY_SOURCE, 'a rank as an attribute')
    call MPI_Comm_create_keyval(copy, delete, key, state, e)
    value = 40
    call MPI_Comm_set_attr(MPI_COMM_WORLD, key, value, e)
    call MPI_Comm_dup(MPI_COMM_WORLD, comm, e)
    call MPI_Comm_get_attr(comm, key, value, flag, e)
    call expect(flag .and. value == 42, 'a copied attribute')
    call MPI_Comm_free(comm, e)
    call expect(deleted == 42, 'a deleted attribute')
    call MPI_Comm_delete_attr(MPI_COMM_WORLD, key, e)
    call MPI_Comm_free_keyval(key, e)
    call expect(key == MPI_KEYVAL_INVALID, 'a freed key')
  end subroutine

  subroutine statuses()
    STATUS(status)
    HANDLE(MPI_Request) :: requests(2)
    integer :: sent(2), count
    integer, asynchronous :: got(2)
    sent = rank
    call MPI_Sendrecv(sent, 1, MPI_INTEGER, next, 9, got, 2, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, status, e)
    call MPI_Get_count(status, MPI_INTEGER, count, e)
    call expect(FIELD(status, MPI_SOURCE) == previous .and. FIELD(status, MPI_TAG) == 9 .and. count == 1, 'a status')
    call MPI_Barrier(MPI_COMM_WORLD, e)
    call MPI_Irecv(got, 2, MPI_INTEGER, next, 1, MPI_COMM_WORLD, requests(1), e)
    call MPI_Isend(sent, 2, MPI_INTEGER, previous, 1, MPI_COMM_WORLD, requests(2), e)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, e)
    call expect(got(2) == next .and. requests(1) == MPI_REQUEST_NULL, 'ignored statuses')
  end subroutine

  subroutine handle(comm, code)
    HANDLE(MPI_Comm) :: comm
    integer :: code
    if (comm == MPI_COMM_SELF) handled = code
  end subroutine

  subroutine strings_and_errors()
    character(MPI_MAX_OBJECT_NAME) :: name
    HANDLE(MPI_Errhandler) :: handler
    integer :: length
    call MPI_Comm_set_name(MPI_COMM_SELF, 'only me  ', e)
    call MPI_Comm_get_name(MPI_COMM_SELF, name, length, e)
    call expect(name == 'only me' .and. length == 7, 'a name')
    call MPI_Comm_create_errhandler(handle, handler, e)
    call MPI_Comm_set_errhandler(MPI_COMM_SELF, handler, e)
    call MPI_Comm_call_errhandler(MPI_COMM_SELF, MPI_ERR_TRUNCATE, e)
    call expect(handled == MPI_ERR_TRUNCATE, 'an error handler')
  end subroutine

  subroutine window()
    HANDLE(MPI_Win) :: win
    integer, volatile :: memory(2)
    integer :: sent(2)
    integer(MPI_ADDRESS_KIND) :: bytes = 8, second = 1, value
    logical :: flag
    sent = rank
    call MPI_Win_create(memory, bytes, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, e)
    call MPI_Win_fence(MPI_MODE_NOPRECEDE, win, e)
    call MPI_Put(sent, 1, MPI_INTEGER, next, second, 1, MPI_INTEGER, win, e)
    call MPI_Win_fence(MPI_MODE_NOSUCCEED, win, e)
    call MPI_Win_get_attr(win, MPI_WIN_SIZE, value, flag, e)
    call expect(memory(2) == previous .and. flag .and. value == 8, 'a window')
    call MPI_Win_free(win, e)
  end subroutine

  subroutine file()
    HANDLE(MPI_File) :: fh
    integer :: values(2)
    values = rank
    call MPI_File_open(MPI_COMM_WORLD, 'data', MPI_MODE_CREATE + MPI_MODE_RDWR + MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, fh, e)
    call MPI_File_write_at_all(fh, int(8 * rank, MPI_OFFSET_KIND), values, 2, MPI_INTEGER, MPI_STATUS_IGNORE, e)
    call MPI_File_sync(fh, e)
    call MPI_Barrier(MPI_COMM_WORLD, e)
    call MPI_File_read_at_all(fh, int(8 * next, MPI_OFFSET_KIND), values, 2, MPI_INTEGER, MPI_STATUS_IGNORE, e)
    call MPI_File_close(fh, e)
    call expect(all(values == next) .and. fh == MPI_FILE_NULL, 'a file')
  end subroutine
end module

program styles
  use checks
  implicit none
  character(MPI_MAX_LIBRARY_VERSION_STRING) :: version
  integer :: length
  call MPI_Init(e)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, e)
  next = mod(rank + 1, ranks)
  previous = mod(rank + ranks - 1, ranks)
  call reductions()
  call attributes()
  call statuses()
  call window()
  call file()
  call strings_and_errors()
  call MPI_Get_library_version(version, length, e)
  if (rank == 0) print '(a)', version(1:4)
  call MPI_Finalize(e)
end program
