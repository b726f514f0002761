//! `RMPI_PROGRESS=thread`: a thread that moves operations along while the program computes.
//!
//! Between calls, a core with work under way is lent to the thread, and the engine holds an empty one in its place. So
//! the two never share it, and a program without the thread takes no lock.

use std::ffi::c_int;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use rmpi_transport::spawn_without_signals;

use crate::core::Core;
use crate::error::{Error, ErrorKind};
use crate::tuning::THREAD_PAUSES;

/// C's `fenv_t`, with room for that of any processor. A sum must have the same bits on either thread, and so needs the
/// program's rounding mode there too.
#[derive(Default)]
#[repr(C)]
struct FloatMode([u64; 8]);

unsafe extern "C" {
    safe fn fegetenv(mode: &mut FloatMode) -> c_int;
    fn fesetenv(mode: &FloatMode) -> c_int;
    /// Stores the mode, and turns traps off.
    safe fn feholdexcept(mode: &mut FloatMode) -> c_int;
}

struct Shared {
    /// The rank's core while that `is_lent`, and otherwise the empty one.
    core: Core,
    is_lent: bool,
    /// The rank's, as it lent the core.
    float_mode: FloatMode,
    /// What has ended the job, for the rank's next call.
    error: Option<Error>,
    /// Whether the thread sleeps until it is woken.
    is_parked: bool,
    must_stop: bool,
}

// SAFETY: the thread only calls `Core::progress`. That clones and drops no `Rc`, and runs no user's reduction while the
// core `is_on_thread`. The memory of an operation is the engine's until a call has ended it, which takes the core back.
unsafe impl Send for Shared {}

struct Desk {
    shared: Mutex<Shared>,
    /// The rank waits for the lock. Relaxed is enough, since that orders all else.
    is_wanted: AtomicBool,
}

impl Desk {
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut pause = *THREAD_PAUSES.start();
        loop {
            let mut shared = self.lock();
            if shared.must_stop {
                return;
            }
            pause = (*THREAD_PAUSES.end()).min(2 * pause);
            if shared.is_lent {
                // SAFETY: `lend` has filled it.
                unsafe { fesetenv(&shared.float_mode) };
                // This thread blocks the signal of a trap, which would then kill the process.
                feholdexcept(&mut FloatMode::default());
            }
            while shared.is_lent && shared.error.is_none() && !self.is_wanted.load(Relaxed) {
                let progress = panic::catch_unwind(AssertUnwindSafe(|| shared.core.progress()));
                let panicked = |_| {
                    Err(Error::new(
                        ErrorKind::Aborted,
                        "rmpi's progress thread has panicked",
                    ))
                };
                match progress.unwrap_or_else(panicked) {
                    Ok(true) => pause = *THREAD_PAUSES.start(),
                    Ok(false) => break,
                    Err(error) => shared.error = Some(error),
                }
            }
            let has_work = shared.is_lent && shared.error.is_none() && shared.core.has_work();
            // A rank that calls often should not have to wake the thread each time.
            let is_parked = !has_work && pause == *THREAD_PAUSES.end();
            shared.is_parked = is_parked;
            drop(shared);
            if is_parked {
                thread::park();
                pause = *THREAD_PAUSES.start();
            } else {
                thread::park_timeout(pause);
            }
        }
    }
}

pub struct ProgressThread {
    desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
    is_lent: bool,
}

impl ProgressThread {
    pub fn start(empty: Core) -> io::Result<Self> {
        let desk = Arc::new(Desk {
            shared: Mutex::new(Shared {
                core: empty,
                is_lent: false,
                float_mode: FloatMode::default(),
                error: None,
                is_parked: false,
                must_stop: false,
            }),
            is_wanted: AtomicBool::new(false),
        });
        let theirs = desk.clone();
        let thread = spawn_without_signals("rmpi-async", move || theirs.work())?;
        Ok(Self {
            desk,
            thread: Some(thread),
            is_lent: false,
        })
    }

    /// Lends `core` to the thread, if it has work.
    pub fn lend(&mut self, core: &mut Core) {
        if !core.has_work() {
            return;
        }
        core.is_on_thread = true;
        let mut shared = self.desk.lock();
        std::mem::swap(&mut shared.core, core);
        shared.is_lent = true;
        fegetenv(&mut shared.float_mode);
        self.is_lent = true;
        let is_parked = std::mem::take(&mut shared.is_parked);
        drop(shared);
        if let Some(thread) = self.thread.as_ref().filter(|_| is_parked) {
            thread.thread().unpark();
        }
    }

    /// Puts the core back, if it is lent. Gives the error with which the job must end, if the thread has met one.
    pub fn take_back(&mut self, core: &mut Core) -> Option<Error> {
        if !std::mem::take(&mut self.is_lent) {
            return None;
        }
        self.desk.is_wanted.store(true, Relaxed);
        let mut shared = self.desk.lock();
        self.desk.is_wanted.store(false, Relaxed);
        std::mem::swap(&mut shared.core, core);
        shared.is_lent = false;
        core.is_on_thread = false;
        shared.error.take()
    }
}

impl Drop for ProgressThread {
    /// Waits for the thread, so that a lent core is dropped here, on the rank's.
    fn drop(&mut self) {
        self.desk.is_wanted.store(true, Relaxed);
        self.desk.lock().must_stop = true;
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
