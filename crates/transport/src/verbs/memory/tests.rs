//! The registry and its cache, on the real kernel and a simulated adapter. Only real pins can show stale data: here
//! the tests check that a registration is not used again.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::libc;

use super::costs::Timing;
use super::*;
use crate::tuning::CACHE_USES;
use crate::verbs::simulator::adapter::Adapter;
use crate::verbs::simulator::fabric::Fabric;
use crate::verbs::simulator::models::{Setup, model};

const BYTES: usize = 1 << 20;
const USES: u64 = *CACHE_USES.start() as u64;

struct Rig {
    registry: Registry,
    device: Adapter,
    /// The process has one watch, and one test's `shmat` would drop another's entries.
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new(lock_limit: Option<usize>) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mut model = model(Setup::Roce, 0, &mut fastrand::Rng::with_seed(0));
        model.probe.lock_limit = lock_limit;
        let free = Timing {
            register: Duration::ZERO,
            deregister: Duration::ZERO,
        };
        let costs = Costs::new(100_000, free, free, Duration::from_micros(100), BYTES);
        let registry = Registry::new(costs, None, lock_limit, 0);
        assert_eq!(registry.summary().cache_off, None);
        let fabric = Fabric::new(0, 0.0, vec![model]);
        Self {
            registry,
            device: Adapter { fabric, index: 0 },
            _turn,
        }
    }

    /// Uses a buffer once, and gives the key of its lasting registration.
    fn key(&mut self, start: *mut c_void) -> Option<u32> {
        // SAFETY: the span is never read.
        let memory = unsafe { RawSpan::new(start.cast(), BYTES) };
        let reference = self.registry.lasting(&mut self.device, memory)?;
        let key = reference.keys.remote_key;
        self.registry.release(&mut self.device, reference);
        Some(key)
    }

    fn cache(&mut self, start: *mut c_void) -> u32 {
        (0..USES)
            .find_map(|_| self.key(start))
            .expect("it is cached")
    }
}

/// Maps `BYTES` of anonymous memory, over `start` unless that is null. The tests never unmap it, since another test's
/// thread could then get the address.
fn map(start: *mut c_void, sharing: i32) -> *mut c_void {
    let fixed = if start.is_null() { 0 } else { libc::MAP_FIXED };
    let flags = sharing | libc::MAP_ANONYMOUS | fixed;
    // SAFETY: a fixed address is one of the test's own mappings.
    let mapped = unsafe {
        libc::mmap(
            start,
            BYTES,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
    };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped
}

fn private() -> *mut c_void {
    map(null_mut(), libc::MAP_PRIVATE)
}

#[test]
fn a_buffer_is_registered_once_and_only_if_it_is_used_again() {
    let mut rig = Rig::new(None);
    let buffer = private();
    let keys: Vec<_> = (0..USES + 5).map(|_| rig.key(buffer)).collect();
    assert_eq!(
        keys.iter().position(Option::is_some),
        Some(USES as usize - 1)
    );
    let counts = rig.registry.summary();
    assert_eq!(
        (counts.registrations, counts.cache_hits, counts.cache_misses),
        (1, 5, USES)
    );
    let shared = map(null_mut(), libc::MAP_SHARED);
    assert!((0..10 * USES).all(|_| rig.key(shared).is_none()));
}

#[test]
fn a_buffer_that_loses_its_pages_loses_its_registration() {
    // SAFETY: each acts on a mapping of `BYTES` that only the test knows.
    let ways: [fn(*mut c_void); 5] = unsafe {
        [
            |buffer| _ = map(buffer, libc::MAP_PRIVATE),
            |buffer| {
                assert_eq!(
                    libc::madvise(buffer.byte_add(BYTES / 2), 1, libc::MADV_DONTNEED),
                    0
                )
            },
            |buffer| assert_eq!(libc::madvise(buffer, BYTES, libc::MADV_FREE), 0),
            |buffer| {
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
                assert_ne!(
                    libc::mremap(buffer, BYTES, BYTES, flags, 0usize),
                    libc::MAP_FAILED
                );
            },
            |buffer| {
                let segment = libc::shmget(libc::IPC_PRIVATE, BYTES / 4, 0o600);
                let inside = buffer.byte_add(BYTES / 2);
                assert_eq!(libc::shmat(segment, inside, libc::SHM_REMAP), inside);
                libc::shmctl(segment, libc::IPC_RMID, null_mut());
            },
        ]
    };
    for (index, way) in ways.into_iter().enumerate() {
        let mut rig = Rig::new(None);
        let buffer = private();
        let key = rig.cache(buffer);
        way(buffer);
        assert_ne!(rig.key(buffer), Some(key), "way {index}");
        assert_eq!(rig.registry.summary().cache_invalidations, 1);
    }
}

#[test]
fn pinned_memory_is_registered_at_once_and_again_when_it_loses_its_pages() {
    let mut rig = Rig::new(None);
    let buffer = private();
    // SAFETY: the span is never read.
    let pinned = unsafe { RawSpan::new(buffer.cast(), BYTES) };
    rig.registry.pin(&mut rig.device, pinned).unwrap();
    let first = rig.key(buffer).unwrap();
    map(buffer, libc::MAP_PRIVATE);
    let second = rig.key(buffer).unwrap();
    assert!(second != first && rig.key(buffer) == Some(second));
    assert_eq!(rig.registry.registered_bytes, BYTES);
    map(buffer, libc::MAP_SHARED);
    assert_eq!(rig.key(buffer), None);
    rig.registry.unpin(&mut rig.device, pinned);
    map(buffer, libc::MAP_PRIVATE);
    rig.registry.pin(&mut rig.device, pinned).unwrap();
    rig.registry.unpin(&mut rig.device, pinned);
    assert_eq!(rig.registry.registered_bytes, 0);
}

#[test]
fn a_mapping_that_the_program_watches_itself_is_not_cached() {
    use linux_raw_sys::general::UFFD_USER_MODE_ONLY;
    use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
    let mut rig = Rig::new(None);
    // Its rights differ from those of the neighbours, which other tests may have had watched.
    let rights = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    let buffer = private();
    // SAFETY: the arrays are the requests' structs, and the mapping is the test's own.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        assert_eq!(libc::mmap(buffer, BYTES, rights, flags, -1, 0), buffer);
        let own = libc::syscall(libc::SYS_userfaultfd, UFFD_USER_MODE_ONLY) as i32;
        assert_eq!(libc::ioctl(own, UFFDIO_API as _, &mut [0xaa_u64, 0, 0]), 0);
        let mut range = [buffer.addr(), BYTES, 2, 0];
        assert_eq!(libc::ioctl(own, UFFDIO_REGISTER as _, &mut range), 0);
    }
    assert!((0..10 * USES).all(|_| rig.key(buffer).is_none()));
}

#[test]
fn an_address_that_keeps_losing_its_pages_is_seldom_cached() {
    let mut rig = Rig::new(None);
    let buffer = private();
    for _ in 0..500 {
        rig.key(buffer);
        rig.key(buffer);
        map(buffer, libc::MAP_PRIVATE);
    }
    assert_eq!(rig.registry.summary().registrations, 4);
    rig.registry.tidy(&mut rig.device);
    assert_eq!(rig.registry.registered_bytes, 0);
}

#[test]
fn the_least_recently_used_entry_makes_room_under_the_lock_limit() {
    let mut rig = Rig::new(Some(2 * BYTES));
    let [first, second, third] = [(); 3].map(|()| private());
    let key = rig.cache(first);
    rig.cache(second);
    rig.key(first);
    rig.cache(third);
    assert_eq!([rig.key(first), rig.key(second)], [Some(key), None]);
    // SAFETY: the span is never read.
    let pinned = unsafe { RawSpan::new(second.cast(), BYTES) };
    rig.registry.pin(&mut rig.device, pinned).unwrap();
    assert!(rig.key(second).is_some() && rig.key(third).is_none());
    assert_eq!(rig.registry.summary().failed_registrations, 0);
}
