//! Ends a process at once, with its buffered output written.
//!
//! `fflush(NULL)` locks each stream in turn, and so waits for ever for a thread that is blocked in `fgets`. This walks
//! glibc's list of streams itself, and touches only those that hold output.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nix::libc::FILE;

/// A write to a pipe that nobody reads never ends, but the process must.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
/// Far longer than another thread's `printf` holds a stream, unless that thread is blocked.
const LOCK_LIMIT: Duration = Duration::from_millis(200);

// SAFETY: these are glibc's signatures.
unsafe extern "C" {
    static stdout: *mut FILE;
    fn __fpending(stream: *mut FILE) -> usize;
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
    fn fflush_unlocked(stream: *mut FILE) -> c_int;
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_iter_begin() -> *mut c_void;
    fn _IO_iter_end() -> *mut c_void;
    fn _IO_iter_next(position: *mut c_void) -> *mut c_void;
    fn _IO_iter_file(position: *mut c_void) -> *mut FILE;
}

/// Ends the process with its output flushed. Exit handlers do not run, since they might call rmpi again.
pub fn exit_at_once(status: i32) -> ! {
    flush_all();
    // SAFETY: it takes only a number.
    unsafe { nix::libc::_exit(status) }
}

/// Flushes every stream of C's and Rust's standard output, and returns within five seconds whatever other threads do.
pub fn flush_all() {
    let (done, is_done) = mpsc::channel();
    let flusher = thread::Builder::new().spawn(move || {
        flush_each();
        let _ = std::io::stdout().flush();
        done.send(())
    });
    match flusher {
        Ok(_) => _ = is_done.recv_timeout(FLUSH_LIMIT),
        Err(_) => flush_each(),
    }
}

fn flush_each() {
    // SAFETY: glibc never frees its standard streams, and the list's lock keeps the others from being closed.
    unsafe {
        // Standard output matters most, and another thread may never let go of the list.
        flush(stdout);
        _IO_list_lock();
        let mut busy = Vec::new();
        let mut position = _IO_iter_begin();
        while position != _IO_iter_end() {
            let stream = _IO_iter_file(position);
            if !try_flush(stream) {
                busy.push(stream);
            }
            position = _IO_iter_next(position);
        }
        // These come last, since their holders may be blocked in a write that would block here too.
        busy.into_iter().for_each(|stream| flush(stream));
        _IO_list_unlock();
    }
}

/// Flushes a stream unless another thread holds it, and says whether that leaves nothing to do.
///
/// # Safety
/// The stream must stay open.
unsafe fn try_flush(stream: *mut FILE) -> bool {
    // SAFETY: the caller's.
    unsafe {
        if __fpending(stream) == 0 {
            return true;
        }
        let is_locked = ftrylockfile(stream) == 0;
        if is_locked {
            fflush_unlocked(stream);
            funlockfile(stream);
        }
        is_locked
    }
}

/// Flushes a stream, without its lock if the holder keeps that for [`LOCK_LIMIT`].
///
/// # Safety
/// The stream must stay open.
unsafe fn flush(stream: *mut FILE) {
    let since = Instant::now();
    // SAFETY: the caller's.
    while !unsafe { try_flush(stream) } {
        if since.elapsed() > LOCK_LIMIT {
            // SAFETY: the caller's. A holder that is blocked is not moving the stream's pointers.
            unsafe { fflush_unlocked(stream) };
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
}
