//! A lock that is biased to its *owner*, the thread that made it.
//!
//! While it is biased, the owner takes it with plain loads and stores. Any other thread takes a mutex, ends the bias, and
//! pays for both threads' fences. From then on the owner takes the mutex too, until it has been alone for a while.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::time::Duration;

use super::sync::Ordering::{Acquire, Relaxed, Release};
use super::sync::{self, AtomicBool, AtomicU32, AtomicUsize, CALLS_FOR_BIAS, Mutex, MutexGuard};

/// How often a thread yields to the owner before it sleeps between its looks. The owner may be in a long copy.
const YIELDS: u32 = 64;
const PAUSE: Duration = Duration::from_micros(50);

/// A value that one thread at a time may use.
pub struct Lock<T> {
    owner: usize,
    /// Only the owner sets it, and only the holder of the mutex clears it.
    is_biased: AtomicBool,
    /// Whether the owner holds the lock by its bias, or is about to try.
    is_owner_inside: AtomicBool,
    can_be_biased: bool,
    forks: usize,
    /// It guards the number of times in a row that the owner has taken it.
    mutex: Mutex<u32>,
    /// The thread that holds the mutex, or zero, and its guard.
    holder: AtomicUsize,
    guard: UnsafeCell<Option<MutexGuard<'static, u32>>>,
    /// How many threads wait for the mutex or for the owner, and how many have ever stopped waiting.
    queued: AtomicU32,
    served: AtomicU32,
    value: UnsafeCell<ManuallyDrop<T>>,
}

// SAFETY: only the thread that holds the lock touches `value` and `guard`, and it drops the guard itself.
unsafe impl<T: Send> Sync for Lock<T> {}
// SAFETY: a lock that can be moved is not held, and so has no guard.
unsafe impl<T: Send> Send for Lock<T> {}

/// Why a thread cannot have a lock.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Refusal {
    /// It has it already.
    Reentered,
    /// Its process is a forked child of the one that made the lock.
    Forked,
}

impl<T> Lock<T> {
    /// This thread becomes the owner.
    pub fn new(value: T) -> Self {
        let can_be_biased = sync::prepare();
        Self {
            owner: sync::this_thread(),
            is_biased: AtomicBool::new(can_be_biased),
            is_owner_inside: AtomicBool::new(false),
            can_be_biased,
            forks: sync::forks(),
            mutex: Mutex::new(0),
            holder: AtomicUsize::new(0),
            guard: UnsafeCell::new(None),
            queued: AtomicU32::new(0),
            served: AtomicU32::new(0),
            value: UnsafeCell::new(ManuallyDrop::new(value)),
        }
    }

    /// Why [`Self::lock`] would fail.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        let me = sync::this_thread();
        // Relaxed: both pair with nothing, since only a value that this thread has stored itself counts.
        let is_inside = me == self.owner && self.is_owner_inside.load(Relaxed);
        if self.forks != sync::forks() {
            Some(Refusal::Forked)
        } else {
            (is_inside || self.holder.load(Relaxed) == me).then_some(Refusal::Reentered)
        }
    }

    /// Waits until no other thread holds it.
    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_, T>, Refusal> {
        if !self.lock_by_bias() {
            self.lock_by_mutex()?;
        }
        Ok(Guard(self, std::marker::PhantomData))
    }

    #[inline(always)]
    fn lock_by_bias(&self) -> bool {
        // Relaxed: only this thread stores it.
        if sync::this_thread() != self.owner || self.is_owner_inside.load(Relaxed) {
            return false;
        }
        // Relaxed, twice: the fence pairs with the one in `end_bias`, so either that sees this store, or this load sees
        // the end of the bias.
        self.is_owner_inside.store(true, Relaxed);
        sync::light_fence();
        let is_biased = self.is_biased.load(Relaxed);
        if !is_biased {
            // Release: see `unlock`.
            self.is_owner_inside.store(false, Release);
        }
        is_biased
    }

    #[cold]
    fn lock_by_mutex(&self) -> Result<(), Refusal> {
        if let Some(refusal) = self.refusal() {
            return Err(refusal);
        }
        let me = sync::this_thread();
        // Relaxed, here and below: the mutex orders `is_biased` and `holder`, and the counts are only hints.
        let at_once = self.mutex.try_lock().ok();
        let mut streak = at_once.filter(|_| !self.is_biased.load(Relaxed));
        if streak.is_none() {
            self.queued.fetch_add(1, Relaxed);
            streak = Some(self.mutex.lock().unwrap_or_else(PoisonError::into_inner));
            self.end_bias();
            self.queued.fetch_sub(1, Relaxed);
            self.served.fetch_add(1, Relaxed);
        }
        if let Some(streak) = &mut streak {
            **streak = if me == self.owner { **streak + 1 } else { 0 };
        }
        self.holder.store(me, Relaxed);
        // SAFETY: this thread now holds the lock, and `unlock` drops the guard while the mutex is still borrowed.
        unsafe {
            *self.guard.get() =
                std::mem::transmute::<Option<MutexGuard<u32>>, Option<MutexGuard<u32>>>(streak);
        }
        Ok(())
    }

    /// The caller holds the mutex. When this returns, the owner does not hold the lock.
    fn end_bias(&self) {
        // Relaxed: the fence pairs with the one in `lock_by_bias`.
        if !self.is_biased.swap(false, Relaxed) {
            return;
        }
        sync::heavy_fence();
        let mut looks = 0;
        // Acquire: pairs with the Release in `unlock`.
        while self.is_owner_inside.load(Acquire) {
            looks += 1;
            match looks {
                ..YIELDS => sync::yield_now(),
                _ => sync::sleep(PAUSE),
            }
        }
    }

    /// # Safety
    /// This thread must hold the lock, and must not use the value until it has taken that again.
    #[inline(always)]
    unsafe fn unlock(&self) {
        // SAFETY: the caller's.
        match unsafe { &mut *self.guard.get() } {
            // Release: pairs with the Acquire in `end_bias`.
            None => self.is_owner_inside.store(false, Release),
            guard => self.unlock_mutex(guard.take()),
        }
    }

    #[cold]
    fn unlock_mutex(&self, mut streak: Option<MutexGuard<u32>>) {
        // Relaxed, twice: the mutex orders both.
        self.holder.store(0, Relaxed);
        if let Some(streak) = streak.as_mut().filter(|it| ***it >= CALLS_FOR_BIAS) {
            **streak = 0;
            self.is_biased.store(self.can_be_biased, Relaxed);
        }
    }
}

impl<T> Drop for Lock<T> {
    fn drop(&mut self) {
        // What a forked child has of the value is still the parent's: its queues, its sockets and its shared memory.
        if self.forks == sync::forks() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(self.value.get_mut()) }
        }
    }
}

/// A hold on a [`Lock`]. It stays on its thread.
pub struct Guard<'a, T>(&'a Lock<T>, std::marker::PhantomData<*mut T>);

impl<T> Guard<'_, T> {
    /// Whether another thread waits for the lock.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        // Relaxed: it is only a hint.
        self.0.queued.load(Relaxed) > 0
    }

    /// Runs `body` without the lock.
    pub fn unlocked<R>(&mut self, body: impl FnOnce() -> R) -> R {
        struct Relock<'a, T>(&'a Lock<T>);
        impl<T> Drop for Relock<'_, T> {
            fn drop(&mut self) {
                // A child that `body` has forked cannot go on with its parent's call.
                if !self.0.lock_by_bias() && self.0.lock_by_mutex().is_err() {
                    std::process::abort();
                }
            }
        }
        // SAFETY: the guard stays borrowed until the lock has been taken again, even if `body` unwinds.
        unsafe { self.0.unlock() };
        let _relock = Relock(self.0);
        body()
    }

    /// Lets one of the threads in that want the lock. To unlock and lock would not: this thread would be faster.
    pub fn step_aside(&mut self) {
        let Lock { queued, served, .. } = self.0;
        // Relaxed: these are only hints.
        let before = served.load(Relaxed);
        self.unlocked(|| {
            while queued.load(Relaxed) > 0 && served.load(Relaxed) == before {
                sync::yield_now();
            }
        });
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this thread holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this thread holds the lock, and has only this guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this thread holds the lock.
        unsafe { self.0.unlock() }
    }
}
