//! A client of PMIx, which `srun --mpi=pmix` and Open MPI's `mpirun` serve. The library is loaded when a job needs it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, mpsc};

use nix::libc;

use super::wakeup::Wakeup;
use super::{Store, record_key};
use crate::exchange::RecordId;
use crate::system;

const SONAME: &CStr = c"libpmix.so.2";
const SUCCESS: c_int = 0;
/// A non-blocking call has finished at once, and will not call back.
const OPERATION_SUCCEEDED: c_int = -157;
const TYPE_MISMATCH: c_int = -18;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_UINT32: u16 = 14;
const TYPE_BYTES: u16 = 27;

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    bytes: Bytes,
    _longest: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *const u8,
    len: usize,
}

impl Bytes {
    /// # Safety
    /// The library must have made `self`, and not freed its bytes. Its pointer is null if there are none.
    unsafe fn copy(self) -> Vec<u8> {
        // SAFETY: the caller's.
        let bytes = unsafe { ptr::slice_from_raw_parts(self.start, self.len).as_ref() };
        bytes.unwrap_or_default().to_vec()
    }
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Callback = unsafe extern "C" fn(c_int, *mut c_void);
type ValueCallback = unsafe extern "C" fn(c_int, *const Value, *mut c_void);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            fn load() -> Result<Self, String> {
                let library = system::load_library(SONAME, libc::RTLD_LOCAL)?;
                Ok(Self {
                    // SAFETY: the name is a C string, and the PMIx standard gives its function this type.
                    $($name: unsafe {
                        let address = libc::dlsym(library.as_ptr(), concat!(stringify!($name), "\0").as_ptr().cast());
                        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) -> $result>>(address)
                            .ok_or(concat!("it has no ", stringify!($name)))?
                    },)*
                })
            }
        }
    };
}

functions! {
    PMIx_Init(*mut Process, *const Info, usize) -> c_int;
    PMIx_Finalize(*const Info, usize) -> c_int;
    PMIx_Abort(c_int, *const c_char, *const Process, usize) -> c_int;
    PMIx_Put(u8, *const c_char, *const Value) -> c_int;
    PMIx_Commit() -> c_int;
    PMIx_Fence(*const Process, usize, *const Info, usize) -> c_int;
    PMIx_Fence_nb(*const Process, usize, *const Info, usize, Callback, *mut c_void) -> c_int;
    PMIx_Get(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
    PMIx_Get_nb(*const Process, *const c_char, *const Info, usize, ValueCallback, *mut c_void) -> c_int;
    PMIx_Error_string(c_int) -> *const c_char;
}

pub struct Pmix {
    library: Functions,
    me: Process,
    completions: mpsc::Receiver<Completion>,
    completer: Completer,
    records: Vec<(RecordId, Vec<u8>)>,
    has_left_barrier: bool,
}

/// The end of a non-blocking call, with its status.
enum Completion {
    Barrier(c_int),
    LookUp(c_int, RecordId, Vec<u8>),
}

/// How the library's thread passes those on.
#[derive(Clone)]
struct Completer {
    sender: mpsc::Sender<Completion>,
    wakeup: Arc<Wakeup>,
}

impl Completer {
    fn complete(&self, completion: Completion) {
        // The rank may have left its job.
        let _ = self.sender.send(completion);
        self.wakeup.wake();
    }
}

/// A get that is under way. The library does not copy its arguments.
struct LookUp {
    id: RecordId,
    owner: Process,
    key: CString,
    completer: Completer,
}

impl Pmix {
    pub fn connect() -> io::Result<Self> {
        let library = Functions::load().map_err(|reason| {
            io::Error::other(format!(
                "the launcher speaks PMIx, but libpmix cannot be loaded: {reason}\n  \
                 Put its folder in LD_LIBRARY_PATH, or start the program with `rmpirun` or `srun --mpi=pmi2`."
            ))
        })?;
        let (sender, completions) = mpsc::channel();
        let wakeup = Arc::new(Wakeup::new()?);
        let mut me = Process {
            namespace: [0; 256],
            rank: 0,
        };
        // The library starts a thread.
        // SAFETY: `me` has room for the result, and there is no info.
        let status =
            system::without_signals(|| unsafe { (library.PMIx_Init)(&mut me, ptr::null(), 0) })?;
        let pmix = Self {
            library,
            me,
            completions,
            completer: Completer { sender, wakeup },
            records: Vec::new(),
            has_left_barrier: false,
        };
        pmix.check("PMIx_Init", status).map(|()| pmix)
    }

    pub fn rank(&self) -> usize {
        self.me.rank as usize
    }

    pub fn size(&self) -> io::Result<usize> {
        Ok(self.number(RANK_WILDCARD, c"pmix.job.size")? as usize)
    }

    fn check(&self, call: &str, status: c_int) -> io::Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the library has a static C string for any status.
        let reason = unsafe { CStr::from_ptr((self.library.PMIx_Error_string)(status)) };
        Err(io::Error::other(format!(
            "{call} failed: {}\n  Try starting the program with `rmpirun` or `srun --mpi=pmi2`.",
            reason.to_string_lossy()
        )))
    }

    /// The data of a key, which must be of type `kind`. What the data points to is the caller's to free.
    fn data(&self, rank: u32, key: &CStr, kind: u16) -> io::Result<Data> {
        let owner = Process { rank, ..self.me };
        let mut found = ptr::null_mut();
        // SAFETY: the pointers are to live values, and there is no info.
        let status =
            unsafe { (self.library.PMIx_Get)(&owner, key.as_ptr(), ptr::null(), 0, &mut found) };
        self.check(&format!("PMIx_Get of {key:?}"), status)?;
        // SAFETY: the library has made the value with malloc, for its caller.
        let value = NonNull::new(found).map(|found| unsafe {
            let value = found.read();
            libc::free(found.as_ptr().cast());
            value
        });
        let data = value
            .filter(|value| value.kind == kind)
            .map(|value| value.data);
        data.ok_or_else(|| {
            io::Error::other(format!("PMIx has a value of the wrong type for {key:?}"))
        })
    }

    fn number(&self, rank: u32, key: &CStr) -> io::Result<u32> {
        // SAFETY: `data` has checked the type.
        Ok(unsafe { self.data(rank, key, TYPE_UINT32)?.number })
    }
}

/// # Safety
/// `completer` must be a `Box<Completer>` that nothing else uses.
unsafe extern "C" fn on_barrier_end(status: c_int, completer: *mut c_void) {
    // SAFETY: the caller's.
    let completer = unsafe { Box::from_raw(completer.cast::<Completer>()) };
    completer.complete(Completion::Barrier(status));
}

/// # Safety
/// `look_up` must be a `Box<LookUp>` that nothing else uses, and `value` null or one of the library's.
unsafe extern "C" fn on_value(status: c_int, value: *const Value, look_up: *mut c_void) {
    // SAFETY: the caller's, and the union's field is that of the value's type.
    let (look_up, record) = unsafe {
        let value = value.as_ref().filter(|value| value.kind == TYPE_BYTES);
        let record = value.map(|value| value.data.bytes.copy());
        (Box::from_raw(look_up.cast::<LookUp>()), record)
    };
    let status = match (status, &record) {
        (SUCCESS, None) => TYPE_MISMATCH,
        _ => status,
    };
    let completion = Completion::LookUp(status, look_up.id, record.unwrap_or_default());
    look_up.completer.complete(completion);
}

impl Store for Pmix {
    fn put(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let key = CString::new(key)?;
        let bytes = Bytes {
            start: value.as_ptr(),
            len: value.len(),
        };
        let value = Value {
            kind: TYPE_BYTES,
            data: Data { bytes },
        };
        // SAFETY: the library copies the key and the bytes.
        let status = unsafe { (self.library.PMIx_Put)(SCOPE_GLOBAL, key.as_ptr(), &value) };
        self.check("PMIx_Put", status)
    }

    fn get(&mut self, rank: usize, key: &str) -> io::Result<Vec<u8>> {
        let data = self.data(rank as u32, &CString::new(key)?, TYPE_BYTES)?;
        // SAFETY: `data` has checked the type. The bytes are from malloc.
        unsafe {
            let copy = data.bytes.copy();
            libc::free(data.bytes.start.cast_mut().cast());
            Ok(copy)
        }
    }

    fn barrier(&mut self) -> io::Result<()> {
        // The servers exchange all values, so that a later get stays within the node.
        let name = b"pmix.collect";
        let mut collect = Info {
            key: [0; 512],
            flags: 0,
            value: Value {
                kind: TYPE_BOOL,
                data: Data { flag: true },
            },
        };
        collect.key[..name.len()].copy_from_slice(name);
        // SAFETY: the call takes nothing.
        self.check("PMIx_Commit", unsafe { (self.library.PMIx_Commit)() })?;
        // SAFETY: no list of processes means the whole job, and there is one info.
        let status = unsafe { (self.library.PMIx_Fence)(ptr::null(), 0, &collect, 1) };
        self.check("PMIx_Fence", status)
    }

    fn start_look_up(&mut self, id: RecordId) -> io::Result<()> {
        let look_up = Box::into_raw(Box::new(LookUp {
            id,
            owner: Process {
                rank: id.rank as u32,
                ..self.me
            },
            key: CString::new(record_key(id.exchange))?,
            completer: self.completer.clone(),
        }));
        // SAFETY: the arguments live until the callback. The library calls back once if it returns success, and otherwise
        // not at all.
        unsafe {
            let owner = &raw const (*look_up).owner;
            let key = (*look_up).key.as_ptr();
            let status =
                (self.library.PMIx_Get_nb)(owner, key, ptr::null(), 0, on_value, look_up.cast());
            if status != SUCCESS {
                on_value(status, ptr::null(), look_up.cast());
            }
        }
        Ok(())
    }

    fn enter_barrier(&mut self) -> io::Result<()> {
        let completer = Box::into_raw(Box::new(self.completer.clone())).cast();
        // SAFETY: the library calls back once if it returns success, and otherwise not at all.
        unsafe {
            match (self.library.PMIx_Fence_nb)(
                ptr::null(),
                0,
                ptr::null(),
                0,
                on_barrier_end,
                completer,
            ) {
                SUCCESS => {}
                OPERATION_SUCCEEDED => on_barrier_end(SUCCESS, completer),
                failure => on_barrier_end(failure, completer),
            }
        }
        Ok(())
    }

    fn progress(&mut self) -> io::Result<()> {
        for completion in self.completions.try_iter() {
            match completion {
                Completion::Barrier(status) => {
                    self.check("PMIx_Fence_nb", status)?;
                    self.has_left_barrier = true;
                }
                Completion::LookUp(status, id, record) => {
                    self.check("PMIx_Get_nb", status)?;
                    self.records.push((id, record));
                }
            }
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        self.completer.wakeup.wait()
    }

    fn descriptor(&self) -> RawFd {
        self.completer.wakeup.descriptor()
    }

    fn take_records(&mut self) -> Vec<(RecordId, Vec<u8>)> {
        std::mem::take(&mut self.records)
    }

    fn has_left_barrier(&self) -> bool {
        self.has_left_barrier
    }

    fn application(&mut self) -> io::Result<u32> {
        // A server need not have the key for a job of one program.
        Ok(self.number(self.me.rank, c"pmix.appnum").unwrap_or(0))
    }

    fn finalize(&mut self) -> io::Result<()> {
        // SAFETY: there is no info.
        let status = unsafe { (self.library.PMIx_Finalize)(ptr::null(), 0) };
        self.check("PMIx_Finalize", status)
    }

    fn abort(&mut self, status: i32) -> io::Result<()> {
        let reason = c"a rank has failed".as_ptr();
        // SAFETY: the reason is a C string, and no list of processes means the whole job.
        let status = unsafe { (self.library.PMIx_Abort)(status, reason, ptr::null(), 0) };
        self.check("PMIx_Abort", status)
    }
}
