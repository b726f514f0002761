//! Wraps the C library's functions whose effect on registered memory the kernel does not report.
//!
//! | Call | Why |
//! |---|---|
//! | `madvise`, `posix_madvise`, `process_madvise` | A guard region discards pages with no event |
//! | `shmat` | `SHM_REMAP` replaces pages with no event |
//! | `mremap` | A watch can split a mapping: see [`remap`](super::remap) |
//! | `syscall` | It can make any of these calls |
//!
//! Any thread may be in a wrapper, also within an allocator or a signal handler. So none allocates or takes a lock.

use std::cell::Cell;
use std::ffi::{CStr, c_long, c_void};
use std::mem::{self, MaybeUninit};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use linux_raw_sys::general::MADV_GUARD_INSTALL;
use nix::errno::Errno;
use nix::libc::{self, SYS_madvise, SYS_mremap, SYS_process_madvise, SYS_shmat};

use super::changes::{CHANGES, EVERYTHING};
use super::rebind::{Rebinding, address_of, rebind};
use super::remap::Remap;

/// On x86-64 and AArch64 any of the wrapped functions can be called as this type: arguments and results are whole
/// registers, variadic or not, and surplus arguments do no harm. A thread that is cancelled unwinds through it.
type Function = unsafe extern "C-unwind" fn(Word, Word, Word, Word, Word, Word, Word) -> Word;
type Word = usize;

/// Each function's name, and the system call that it makes. The first argument of `syscall` says that.
const FUNCTIONS: [(&CStr, Option<c_long>); 6] = [
    (c"madvise", Some(SYS_madvise)),
    (c"posix_madvise", Some(SYS_madvise)),
    (c"process_madvise", Some(SYS_process_madvise)),
    (c"shmat", Some(SYS_shmat)),
    (c"mremap", Some(SYS_mremap)),
    (c"syscall", None),
];

/// A function has up to two definitions in use: the C library's, and one that comes before it, such as a tracer's. The
/// tracer may have looked up the C library's long ago, so each has a wrapper of its own.
const DEFINITIONS: usize = 2;

const WRAPPERS: [[Function; DEFINITIONS]; FUNCTIONS.len()] = [
    [wrapper::<0, 0>, wrapper::<0, 1>],
    [wrapper::<1, 0>, wrapper::<1, 1>],
    [wrapper::<2, 0>, wrapper::<2, 1>],
    [wrapper::<3, 0>, wrapper::<3, 1>],
    [wrapper::<4, 0>, wrapper::<4, 1>],
    [wrapper::<5, 0>, wrapper::<5, 1>],
];

/// The address of what each of [`WRAPPERS`] wraps.
static WRAPPED: [[AtomicUsize; DEFINITIONS]; FUNCTIONS.len()] =
    [const { [const { AtomicUsize::new(0) }; DEFINITIONS] }; FUNCTIONS.len()];

thread_local! {
    static IS_IN_VERBS: Cell<bool> = const { Cell::new(false) };
}

/// Puts the wrappers in place for the rest of the process's life, or says why that cannot be done.
pub fn install() -> Result<(), String> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    let explain = |why| format!("calls to madvise, shmat and mremap cannot be followed: {why}");
    OUTCOME.get_or_init(|| wrap().map_err(explain)).clone()
}

fn wrap() -> Result<(), String> {
    if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        return Err("that needs x86-64 or AArch64".into());
    }
    let c_library = keep_loaded(c"libc.so.6");
    if c_library.is_null() {
        return Err("the program is not linked dynamically with glibc".into());
    }
    let mut own = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: a call that succeeds fills in the struct, with a C string as the name.
    unsafe {
        if libc::dladdr(wrap as *const c_void, own.as_mut_ptr()) != 0 {
            // The wrappers must outlast a `dlclose` of the library that rmpi is part of. A name without a folder is the
            // program's, and the loader would search for it.
            let name = CStr::from_ptr(own.assume_init().dli_fname);
            if name.to_bytes().contains(&b'/') {
                keep_loaded(name);
            }
        }
    }
    let mut rebindings = Vec::new();
    for (function, (name, _)) in FUNCTIONS.into_iter().enumerate() {
        let own = address_of(c_library, name);
        let first = address_of(libc::RTLD_DEFAULT, name).filter(|&first| Some(first) != own);
        for (definition, from) in [own, first].into_iter().enumerate() {
            let Some(from) = from else { continue };
            // Release pairs with the Acquire in `wrapper`.
            WRAPPED[function][definition].store(from, Release);
            let to = WRAPPERS[function][definition] as usize;
            rebindings.push(Rebinding { name, from, to });
        }
    }
    // SAFETY: each wrapper passes its arguments on, and stays loaded.
    unsafe { rebind(&rebindings) }
}

/// The handle of a library that is loaded already, or null.
fn keep_loaded(name: &CStr) -> *mut c_void {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: the name is a C string, and nothing is loaded.
    unsafe { libc::dlopen(name.as_ptr(), flags) }
}

/// Runs a call of libibverbs, and keeps that from changing which pages a forked child gets.
///
/// After anyone's `ibv_fork_init`, rdma-core 35 to 50 hides registered pages from a child even where the kernel copies them
/// for it. The wrappers are installed only on such kernels.
pub fn leaving_fork_alone<R>(call: impl FnOnce() -> R) -> R {
    IS_IN_VERBS.set(true);
    let result = call();
    IS_IN_VERBS.set(false);
    result
}

/// # Safety
/// The arguments are good for the function that this wraps.
unsafe extern "C-unwind" fn wrapper<const FUNCTION: usize, const DEFINITION: usize>(
    a: Word,
    b: Word,
    c: Word,
    d: Word,
    e: Word,
    f: Word,
    g: Word,
) -> Word {
    // Acquire pairs with the Release in `wrap`.
    let address = WRAPPED[FUNCTION][DEFINITION].load(Acquire);
    // SAFETY: the address was stored before anyone could call this wrapper. See `Function`.
    let wrapped: Function =
        unsafe { mem::transmute(std::ptr::with_exposed_provenance::<()>(address)) };
    // SAFETY: the call is the program's own.
    unsafe {
        match FUNCTIONS[FUNCTION].1 {
            Some(number) => follow(number, [a, b, c, d, e], &|[a, b, c, d, e]| {
                wrapped(a, b, c, d, e, 0, 0)
            }),
            None => follow(a as c_long, [b, c, d, e, f], &|[b, c, d, e, f]| {
                wrapped(a, b, c, d, e, f, g)
            }),
        }
    }
}

/// Makes system call `number` through `call`, and logs the pages that it may have discarded. One that fails may have done
/// a part of its work.
///
/// # Safety
/// As for that system call.
#[allow(non_upper_case_globals, reason = "the names are the C library's")]
unsafe fn follow(number: c_long, words: [Word; 5], call: &impl Fn([Word; 5]) -> Word) -> Word {
    // An `int` leaves the upper half of its register undefined.
    let int = |index: usize| words[index] as i32;
    let change = match number {
        SYS_madvise if int(2) == MADV_GUARD_INSTALL as i32 => {
            words[0]..words[0].saturating_add(words[1])
        }
        SYS_madvise
            if matches!(int(2), libc::MADV_DONTFORK | libc::MADV_DOFORK) && IS_IN_VERBS.get() =>
        {
            return 0;
        }
        // Its list of ranges may not be readable.
        SYS_process_madvise if int(3) == MADV_GUARD_INSTALL as i32 => EVERYTHING,
        // The segment's length is not among the arguments.
        SYS_shmat if int(2) & libc::SHM_REMAP != 0 => words[1]..usize::MAX,
        // SAFETY: the caller's.
        SYS_mremap => return unsafe { remap(words, call) },
        _ => return call(words),
    };
    let result = call(words);
    CHANGES.append(change);
    result
}

/// # Safety
/// As for `mremap`.
unsafe fn remap(words: [Word; 5], call: &impl Fn([Word; 5]) -> Word) -> Word {
    let [start, old_bytes, new_bytes, flags, target] = words;
    let request = Remap {
        start,
        old_bytes,
        new_bytes,
        flags: flags as i32,
        target,
    };
    let mremap = |it: Remap| {
        let result = call([
            it.start,
            it.old_bytes,
            it.new_bytes,
            it.flags as Word,
            it.target,
        ]);
        Errno::result(result as isize).map(|_| result)
    };
    let errno_before = Errno::last_raw();
    // SAFETY: the caller's.
    let outcome = unsafe { request.run(&mremap) };
    Errno::set_raw(outcome.map_or_else(|errno| errno as i32, |_| errno_before));
    outcome.unwrap_or(libc::MAP_FAILED.addr())
}
