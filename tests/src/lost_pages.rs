//! Buffers that keep their address and lose their pages. A registration that outlived them would move the old pages.
//!
//! Rank 0 owns the buffers, and rank 1 is the other end.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::thread;

use nix::libc::{self, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED};
use rmpi::op::Max;
use rmpi::{Comm, Result, Tag};

use crate::numbers;

/// Long enough for a rendezvous.
const BYTES: usize = 160 << 10;
/// More uses than any buffer needs to be cached. A target's may count only once its source is cached.
const USES: usize = 40;
const PAGE_BYTES: usize = 4096;
const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    UnmapAndMap,
    MapOver,
    MoveAway,
    MoveOver,
    MoveAndLeaveEmpty,
    ShrinkAndGrow,
    DontNeed,
    FreeAndReclaim,
    Attach,
    /// The mapping ends up looking as it did.
    AttachDetachAndGrow,
    /// It changes nothing before Linux 6.13.
    Guard,
    LowerTheBreak,
    /// Its pages must stay with the parent, whoever writes first.
    Fork,
    /// Old kernels copy the page at the next store.
    Protect,
    PunchHole,
    TruncateShared,
    TruncatePrivate,
}

use Way::*;

const ANONYMOUS: [Way; 14] = [
    UnmapAndMap,
    MapOver,
    MoveAway,
    MoveOver,
    MoveAndLeaveEmpty,
    ShrinkAndGrow,
    DontNeed,
    FreeAndReclaim,
    Attach,
    AttachDetachAndGrow,
    Guard,
    LowerTheBreak,
    Fork,
    Protect,
];
/// These leave the memory of a [`Comm::buffer`] fit to be freed.
const OF_A_BUFFER: [Way; 4] = [MapOver, DontNeed, FreeAndReclaim, Guard];
/// These cause no event, so their memory must never be cached.
const OF_A_FILE: [Way; 3] = [PunchHole, TruncateShared, TruncatePrivate];

/// `BYTES` that are never given back, so that each case has an address of its own.
#[derive(Clone, Copy)]
struct Mapping {
    address: usize,
    file: i32,
}

fn succeeded(status: impl TryInto<isize>) {
    let has_failed = status.try_into().is_ok_and(|status| status == -1);
    assert!(!has_failed, "{}", std::io::Error::last_os_error());
}

/// # Safety
/// With `MAP_FIXED`, nothing may use what lies at `start`.
unsafe fn map(start: *mut c_void, flags: i32, file: i32) -> *mut c_void {
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller's.
    let mapped = unsafe { libc::mmap(start, BYTES, rights, flags, file, 0) };
    succeeded(mapped as isize);
    mapped
}

impl Mapping {
    fn new(way: Way) -> Self {
        let mut file = -1;
        // SAFETY: each makes new memory.
        let start = unsafe {
            match way {
                LowerTheBreak => libc::sbrk(BYTES as isize),
                PunchHole | TruncateShared | TruncatePrivate => {
                    file = libc::memfd_create(c"buffer".as_ptr(), 0);
                    succeeded(libc::ftruncate(file, BYTES as i64));
                    let is_private = way == TruncatePrivate;
                    let sharing = if is_private { MAP_PRIVATE } else { MAP_SHARED };
                    map(null_mut(), sharing, file)
                }
                _ => map(null_mut(), MAP_PRIVATE | MAP_ANONYMOUS, -1),
            }
        };
        let address = start.expose_provenance();
        Self { address, file }
    }

    fn start(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    fn lose_pages(self, way: Way) {
        let start = self.start();
        let half = BYTES / 2;
        let anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
        let moving = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: no slice of the mapping is alive, and each way ends with `BYTES` of writable memory at `start`. No
        // other thread maps memory meanwhile. The child makes only one system call.
        unsafe {
            let middle = start.byte_add(half);
            let other = map(null_mut(), anonymous, -1);
            match way {
                UnmapAndMap => {
                    succeeded(libc::munmap(start, BYTES));
                    map(start, anonymous | MAP_FIXED, -1);
                }
                MapOver => _ = map(start, anonymous | MAP_FIXED, -1),
                MoveAway => {
                    succeeded(libc::mremap(start, BYTES, BYTES, moving, other) as isize);
                    map(start, anonymous | MAP_FIXED, -1);
                }
                MoveOver => succeeded(libc::mremap(other, BYTES, BYTES, moving, start) as isize),
                MoveAndLeaveEmpty => {
                    let flags = moving | libc::MREMAP_DONTUNMAP;
                    succeeded(libc::mremap(start, BYTES, BYTES, flags, other) as isize);
                }
                ShrinkAndGrow => {
                    succeeded(libc::mremap(start, BYTES, half, 0) as isize);
                    succeeded(libc::mremap(start, half, BYTES, 0) as isize);
                }
                DontNeed => succeeded(libc::madvise(middle, 1, libc::MADV_DONTNEED)),
                FreeAndReclaim => {
                    succeeded(libc::madvise(start, BYTES, libc::MADV_FREE));
                    succeeded(libc::madvise(start, BYTES, libc::MADV_PAGEOUT));
                }
                Attach => {
                    let segment = libc::shmget(libc::IPC_PRIVATE, half / 2, 0o600);
                    succeeded(libc::shmat(segment, middle, libc::SHM_REMAP) as isize);
                    succeeded(libc::shmctl(segment, libc::IPC_RMID, null_mut()));
                }
                AttachDetachAndGrow => {
                    let segment = libc::shmget(libc::IPC_PRIVATE, half, 0o600);
                    succeeded(libc::shmat(segment, middle, libc::SHM_REMAP) as isize);
                    succeeded(libc::shmctl(segment, libc::IPC_RMID, null_mut()));
                    succeeded(libc::shmdt(middle));
                    succeeded(libc::mremap(start, half, BYTES, 0) as isize);
                }
                Guard => {
                    if libc::madvise(middle, 1, MADV_GUARD_INSTALL) == 0 {
                        succeeded(libc::madvise(middle, 1, MADV_GUARD_REMOVE));
                    }
                }
                LowerTheBreak => {
                    assert_eq!(libc::sbrk(0), start.byte_add(BYTES), "malloc has moved it");
                    succeeded(libc::sbrk(-(BYTES as isize)) as isize);
                    succeeded(libc::sbrk(BYTES as isize) as isize);
                }
                Fork => {
                    let child = libc::fork();
                    if child == 0 {
                        loop {
                            libc::pause();
                        }
                    }
                    succeeded(child);
                    start.write_bytes(1, BYTES);
                    succeeded(libc::kill(child, libc::SIGKILL));
                    succeeded(libc::waitpid(child, null_mut(), 0));
                }
                Protect => {
                    succeeded(libc::mprotect(start, BYTES, libc::PROT_READ));
                    succeeded(libc::mprotect(
                        start,
                        BYTES,
                        libc::PROT_READ | libc::PROT_WRITE,
                    ));
                    start.write_bytes(1, BYTES);
                }
                PunchHole => {
                    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
                    succeeded(libc::fallocate(self.file, mode, 0, BYTES as i64));
                }
                TruncateShared | TruncatePrivate => {
                    succeeded(libc::ftruncate(self.file, 0));
                    succeeded(libc::ftruncate(self.file, BYTES as i64));
                }
            }
        }
    }

    /// Sends the numbers of `key` from rank `sender`'s mapping into the other's, and says whether they have arrived.
    fn transfer(self, world: &Comm, sender: usize, key: usize) -> Result<bool> {
        // SAFETY: the mapping has `BYTES`, starts at a multiple of 8, and has no other slice.
        let buffer = unsafe { std::slice::from_raw_parts_mut(self.start().cast(), BYTES / 8) };
        let expected = numbers(key, buffer.len());
        if world.rank() == sender {
            buffer.copy_from_slice(&expected);
            world.send(1 - sender, Tag(0), buffer)?;
        } else {
            world.recv(sender, Tag(0), buffer)?;
        }
        Ok(*buffer == expected)
    }
}

fn cache_hits(world: &Comm) -> Result<u64> {
    Ok(world.rdma_statistics()?.expect("verbs").cache_hits)
}

/// Says whether the data is right after the pages have gone.
fn survives(
    world: &Comm,
    mapping: Mapping,
    way: Way,
    sender: usize,
    is_other_thread: bool,
) -> Result<bool> {
    let is_owner = world.rank() == 0;
    let hits_before = cache_hits(world)?;
    let mut is_cached = false;
    // The other end is cached by the time of the cases that never are.
    let uses = if ANONYMOUS.contains(&way) {
        USES
    } else {
        USES / 2
    };
    for key in 0..uses {
        assert!(mapping.transfer(world, sender, key)?, "{way:?}, use {key}");
        let has_hit = is_owner && cache_hits(world)? > hits_before;
        is_cached = world.allreduce_one(u8::from(has_hit), Max)? > 0;
        if is_cached {
            break;
        }
    }
    let has_cache = world.rdma_statistics()?.expect("verbs").cache_off.is_none();
    assert_eq!(is_cached, has_cache && ANONYMOUS.contains(&way), "{way:?}");
    if is_owner && is_other_thread {
        let loser = thread::spawn(move || mapping.lose_pages(way));
        loser.join().unwrap();
    } else if is_owner {
        mapping.lose_pages(way);
    }
    mapping.transfer(world, sender, USES)
}

/// Prints each case that has delivered stale data, and then how many cases there were.
pub fn run(world: &Comm) -> Result<()> {
    // SAFETY: these only make malloc take plenty now and keep it, so that it leaves the break alone.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::free(std::hint::black_box(libc::malloc(8 << 20)));
    }
    let other_end = Mapping::new(MapOver);
    let mut cases = 0;
    for way in ANONYMOUS.into_iter().chain(OF_A_FILE) {
        for (sender, role) in [(0, "source"), (1, "target")] {
            for is_other_thread in [false, true] {
                let mapping = match world.rank() {
                    0 => Mapping::new(way),
                    _ => other_end,
                };
                if !survives(world, mapping, way, sender, is_other_thread)? {
                    println!("stale {role} after {way:?}, by another thread: {is_other_thread}");
                }
                cases += 1;
            }
        }
    }
    for way in OF_A_BUFFER {
        for (sender, role) in [(0, "source"), (1, "target")] {
            let mut buffer = world.buffer::<u8>(BYTES + PAGE_BYTES)?;
            let start = buffer.as_mut_ptr().expose_provenance();
            let address = start.next_multiple_of(PAGE_BYTES);
            let mapping = Mapping { address, file: -1 };
            if !survives(world, mapping, way, sender, false)? {
                println!("stale {role} from Comm::buffer after {way:?}");
            }
            cases += 1;
        }
    }
    if world.rank() == 0 {
        println!("{cases} cases");
    }
    Ok(())
}
