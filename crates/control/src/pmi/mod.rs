//! Start-up through another launcher's process management interface: a key-value store and a barrier.

mod pmi1;
mod pmix;
mod wakeup;
mod wire;

use std::io;
use std::os::fd::RawFd;

use serde::{Serialize, de::DeserializeOwned};

pub use self::pmi1::Pmi1;
pub use self::pmix::Pmix;
pub use self::wakeup::Wakeup;
use crate::codec;
use crate::exchange::{Column, Digest, MIXED_BUILDS, Publication, RecordId};

/// How many parts of a digest one rank merges. Each level of the tree costs a barrier.
const FAN_IN: usize = 32;

/// What PMI-1 and PMIx have in common.
pub trait Store: Send {
    /// Stores a value of this rank's, which the others see after the next barrier.
    fn put(&mut self, key: &str, value: &[u8]) -> io::Result<()>;
    fn get(&mut self, rank: usize, key: &str) -> io::Result<Vec<u8>>;
    fn barrier(&mut self) -> io::Result<()>;
    /// Asks for an address record without waiting.
    fn start_look_up(&mut self, id: RecordId) -> io::Result<()>;
    /// Enters the last barrier without waiting for its end, since the rank must go on answering its peers.
    fn enter_barrier(&mut self) -> io::Result<()>;
    /// Takes the look-ups and that barrier as far as they go without waiting.
    fn progress(&mut self) -> io::Result<()>;
    /// Blocks until [`Self::progress`] may get further with a look-up.
    fn wait(&mut self) -> io::Result<()>;
    /// It has an event, for reading or writing, whenever [`Self::progress`] may get further.
    fn descriptor(&self) -> RawFd;
    /// The look-ups that have ended since the last call.
    fn take_records(&mut self) -> Vec<(RecordId, Vec<u8>)>;
    /// Whether the barrier of [`Self::enter_barrier`] has ended.
    fn has_left_barrier(&self) -> bool;
    /// Which of the launcher's programs this is, counted from 0.
    fn application(&mut self) -> io::Result<u32>;
    fn finalize(&mut self) -> io::Result<()>;
    /// Ends the whole job. If this rank only exited, `srun` would let the others run on.
    fn abort(&mut self, status: i32) -> io::Result<()>;
}

/// The nodes and the classes of some consecutive ranks.
type Part = (Column<u64>, Column<Vec<u8>>);

impl dyn Store {
    pub fn put_value(&mut self, key: &str, value: &impl Serialize) -> io::Result<()> {
        self.put(key, &codec::encode(value).map_err(io::Error::other)?)
    }

    pub fn get_value<T: DeserializeOwned>(&mut self, rank: usize, key: &str) -> io::Result<T> {
        codec::decode(&self.get(rank, key)?).map_err(|_| io::Error::other(MIXED_BUILDS))
    }

    /// Passes the exchange of this `number`. A store cannot reduce, so the ranks merge the digest along a tree.
    pub fn exchange(&mut self, number: u32, own: Publication, size: usize) -> io::Result<Digest> {
        let key = |level: usize| format!("rmpi-digest-{number}-{level}");
        // A different rank of each subtree merges each level, so that none has more than FAN_IN parts to get.
        let holder =
            |first_rank: usize, level: usize| (first_rank + level.saturating_sub(1)).min(size - 1);
        self.put(&record_key(number), &own.record)?;
        self.put_value(
            &key(0),
            &(Column::of([&own.node]), Column::of([&own.class])),
        )?;
        let mut level = 0;
        let mut width = 1;
        while level == 0 || width < size {
            self.barrier()?;
            let first_rank = own.rank - own.rank % (width * FAN_IN);
            if own.rank == holder(first_rank, level + 1) {
                let children = (first_rank..size).step_by(width).take(FAN_IN);
                let parts = children.map(|child| self.get_value(holder(child, level), &key(level)));
                let parts: Vec<Part> = parts.collect::<io::Result<_>>()?;
                let nodes = Column::of(parts.iter().flat_map(|(nodes, _)| nodes.values()));
                let classes = Column::of(parts.iter().flat_map(|(_, classes)| classes.values()));
                if width * FAN_IN < size {
                    self.put_value(&key(level + 1), &(nodes, classes))?;
                } else {
                    let node_of = nodes.index_of;
                    self.put_value(&key(level + 1), &Digest { node_of, classes })?;
                }
            }
            level += 1;
            width *= FAN_IN;
        }
        self.barrier()?;
        self.get_value(holder(0, level), &key(level))
    }
}

fn record_key(exchange: u32) -> String {
    format!("rmpi-record-{exchange}")
}
