//! What a simulated core pays for the cache lines of shared memory.
//!
//! A line costs the latency between the core and the one that had it last. Loads that follow each other have several lines
//! under way at once. A rank's own memory and its arithmetic cost nothing, and no link between caches fills up.

use std::time::Duration;

use rustc_hash::FxHashMap;

const LINE_BYTES: usize = 64;

/// What a frame costs on one kind of link.
#[derive(Clone, Copy, Debug)]
pub struct LinkCosts {
    /// For an empty frame, from the start of its send to the end of its receive.
    pub latency: Duration,
    /// Each core's part of that.
    pub overhead: Duration,
    /// The speed of a core's copy within a node, and of a node's port between nodes.
    pub bytes_per_us: u64,
}

impl LinkCosts {
    /// The time that `bytes` take at that speed.
    pub fn time(&self, bytes: usize) -> Duration {
        Duration::from_nanos(bytes as u64 * 1000 / self.bytes_per_us)
    }
}

/// The shape of a node, whose ranks lie on its cores in order.
#[derive(Clone, Copy, Debug)]
pub struct CacheCosts {
    /// The cores that share a cache.
    pub cache_cores: u8,
    /// Those of a socket.
    pub socket_cores: u8,
    /// What a line takes within a cache, across caches, and across sockets.
    pub line_ns: [u64; 3],
    /// The lines that a core can wait for at once.
    pub lines_in_flight: u64,
}

/// A line of a board.
#[derive(Default)]
struct Line {
    writer: u8,
    written_at: Duration,
    /// The cores that have it.
    holders: Vec<u8>,
}

/// Which core has each line of the shared areas.
pub struct Caches {
    costs: CacheCosts,
    /// The address of the first area.
    start: usize,
    /// The core that has used each line of the buffers last.
    users: Vec<u8>,
    lines: FxHashMap<usize, Line>,
    /// The core that runs, and how far it has come.
    core: u8,
    pub(super) clock: Duration,
    burst: Burst,
}

/// The misses that the running core has under way together.
#[derive(Default)]
struct Burst {
    start: Duration,
    sum_ns: u64,
    longest_ns: u64,
}

impl Caches {
    pub(super) fn new(costs: CacheCosts, areas: std::ops::Range<usize>) -> Self {
        Self {
            costs,
            start: areas.start,
            users: vec![0; areas.len().div_ceil(LINE_BYTES)],
            lines: FxHashMap::default(),
            core: 0,
            clock: Duration::ZERO,
            burst: Burst::default(),
        }
    }

    /// Lets `core` run from `clock` on.
    pub(super) fn run(&mut self, core: u8, clock: Duration) {
        if (core, clock) != (self.core, self.clock) {
            self.core = core;
            self.stall_until(clock);
        }
    }

    fn stall_until(&mut self, clock: Duration) {
        self.clock = clock;
        self.burst = Burst {
            start: clock,
            ..Burst::default()
        };
    }

    fn miss(&mut self, holder: u8, lines: usize) {
        let time = self.costs.between(holder, self.core);
        let burst = &mut self.burst;
        burst.sum_ns += time * lines as u64;
        burst.longest_ns = burst.longest_ns.max(time);
        let time = burst
            .longest_ns
            .max(burst.sum_ns / self.costs.lines_in_flight);
        self.clock = burst.start + Duration::from_nanos(time);
    }

    /// The running core reads a line of a board.
    pub fn load(&mut self, address: usize) {
        let line = self.lines.entry(address).or_default();
        if !line.holders.contains(&self.core) {
            line.holders.push(self.core);
            let (writer, written_at) = (line.writer, line.written_at);
            if written_at <= self.burst.start {
                return self.miss(writer, 1);
            }
            // The core has waited for this store, and what follows depends on it.
            let time = Duration::from_nanos(self.costs.between(writer, self.core));
            self.stall_until(self.clock.max(written_at + time));
        }
    }

    /// It changes one, which it must first take from every other core.
    pub fn store(&mut self, address: usize) {
        let line = self.lines.entry(address).or_default();
        let holders = line.holders.drain(..);
        let farthest = holders.map(|it| self.costs.between(it, self.core)).max();
        self.clock = self.clock.max(line.written_at) + Duration::from_nanos(farthest.unwrap_or(0));
        line.holders.push(self.core);
        line.writer = self.core;
        line.written_at = self.clock;
        self.stall_until(self.clock);
    }

    /// It reads or writes `bytes` at `address`, which need not lie in an area.
    pub fn copy(&mut self, address: usize, bytes: usize) {
        let Some(offset) = address.checked_sub(self.start) else {
            return;
        };
        let lines = offset / LINE_BYTES..(offset + bytes).div_ceil(LINE_BYTES);
        let mut all = std::mem::take(&mut self.users);
        let users = all.get_mut(lines).unwrap_or_default();
        users
            .chunk_by(u8::eq)
            .for_each(|run| self.miss(run[0], run.len()));
        users.fill(self.core);
        self.users = all;
    }
}

impl CacheCosts {
    /// Those of a frame between two cores. Its first line crosses twice: to its writer, and back to its reader.
    pub(super) fn link(&self, [from, to]: [u8; 2], overhead: Duration) -> LinkCosts {
        let line_ns = self.between(from, to).max(self.line_ns[0]);
        LinkCosts {
            latency: 2 * (overhead + Duration::from_nanos(line_ns)),
            overhead,
            bytes_per_us: 1000 * LINE_BYTES as u64 * self.lines_in_flight / line_ns,
        }
    }

    fn between(&self, one: u8, other: u8) -> u64 {
        let share = |cores: u8| one / cores == other / cores;
        match () {
            () if one == other => 0,
            () if share(self.cache_cores) => self.line_ns[0],
            () if share(self.socket_cores) => self.line_ns[1],
            () => self.line_ns[2],
        }
    }
}
