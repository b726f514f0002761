//! What the protocols need from an adapter. libibverbs provides it, and so does a simulator as strict as hardware.

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;

use crate::span::{RawSpan, RawSpanMut, Span};

/// What memory is registered for. A peer may write only to a window.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Access {
    /// For a peer to read once, which read-only pages allow.
    Source,
    /// To read into once.
    Target,
    /// For both, again and again.
    Lasting,
    /// To send from and receive into, for the whole job.
    Pool,
    /// For any peer to read and write.
    Window,
}

/// The handle and the keys of registered memory.
#[derive(Clone, Copy)]
pub struct MemoryRegion {
    pub handle: usize,
    pub local_key: u32,
    pub remote_key: u32,
}

/// What to ask of a new queue pair.
#[derive(Clone, Copy)]
pub struct QpCapabilities {
    /// A UD queue pair has this many receives of its own. Without any, it is RC and uses the shared queue.
    pub receives: usize,
    pub sends: usize,
    pub inline_bytes: usize,
}

#[derive(Clone, Copy, Default)]
pub struct QueuePair {
    /// Small, and reused after [`Device::destroy_queue_pair`].
    pub handle: usize,
    pub number: u32,
    /// What was granted.
    pub inline_bytes: usize,
}

/// The way to a remote port.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct Path {
    pub lid: u16,
    pub service_level: u8,
    pub global: Option<GlobalRoute>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct GlobalRoute {
    pub gid: [u8; 16],
    pub source_gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// What a queue pair needs to start.
#[derive(Clone, Copy)]
pub enum Service {
    Ud {
        qkey: u32,
    },
    Rc {
        path: Path,
        mtu: usize,
        reads: u8,
        remote_number: u32,
        remote_psn: u32,
        psn: u32,
    },
}

/// A request for a send queue.
pub struct WorkRequest<'a> {
    pub id: u64,
    pub action: Action,
    pub data: Data<'a>,
    pub is_signalled: bool,
}

/// When the device hears of a work request. Each time costs a write across the bus, so a burst shares one.
#[derive(Clone, Copy, PartialEq)]
pub enum Doorbell {
    Now,
    /// With a later request, or at [`Device::ring`].
    Later,
}

/// A request for a receive queue. The device owns `slot` until its completion.
pub struct Receive {
    pub id: u64,
    pub slot: RawSpanMut,
}

/// The local memory of a work request.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    /// It is copied as the request is posted.
    Inline(Span<'a>),
    /// The device uses it until this or a later request of the queue completes.
    Registered { memory: RawSpan, local_key: u32 },
}

#[derive(Clone, Copy)]
pub enum Action {
    /// On RC. The receiver finds `immediate` in its completion.
    Send { immediate: u32 },
    SendDatagram {
        address_handle: usize,
        remote_number: u32,
        qkey: u32,
    },

    /// It fills the request's data.
    Read { address: u64, remote_key: u32 },
    /// Its completion says only that the peer's adapter has the data.
    Write { address: u64, remote_key: u32 },
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub id: u64,
    pub queue_number: u32,
    /// The bytes that a receive got, or why the request failed. The fields above are valid either way.
    pub outcome: Result<usize, &'static str>,
    /// Of a receive on RC.
    pub immediate: u32,
}

/// One open port, with one completion queue and one shared receive queue. Dropping it stops all access to memory.
pub trait Device: Send + 'static {
    /// Makes those two queues, or only the first if there are no `shared_receives`. It comes before any queue pair.
    fn create_queues(&mut self, completions: usize, shared_receives: usize) -> io::Result<()>;
    /// Pins whole pages, and gives access to just these addresses.
    fn register(&mut self, pages: Range<usize>, access: Access) -> io::Result<MemoryRegion>;
    fn deregister(&mut self, region: MemoryRegion);
    fn create_address_handle(&mut self, path: &Path) -> io::Result<usize>;
    fn create_queue_pair(&mut self, capabilities: QpCapabilities) -> io::Result<QueuePair>;
    /// Takes a new queue pair to the ready-to-send state.
    fn start(&mut self, queue_pair: usize, pkey_index: u16, service: Service) -> io::Result<()>;
    fn destroy_queue_pair(&mut self, queue_pair: usize);
    /// Posts to a UD queue pair, or to the shared queue.
    fn post_receives(
        &mut self,
        queue_pair: Option<usize>,
        receives: &[Receive],
        local_key: u32,
    ) -> io::Result<()>;
    fn post_send(
        &mut self,
        queue_pair: usize,
        request: &WorkRequest,
        doorbell: Doorbell,
    ) -> io::Result<()>;
    /// Starts the requests that wait for their doorbell.
    fn ring(&mut self) -> io::Result<()>;
    /// Appends a few completions.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> io::Result<()>;
    /// Makes the next completion show on a descriptor.
    fn arm(&mut self) -> io::Result<()>;
    /// Drains the asynchronous events. One that the job cannot survive is an error.
    fn check_events(&mut self) -> io::Result<()>;
    /// What was wrong with the port at the last check, and what to do if that lasts.
    fn outage(&self) -> Option<&'static str>;
    fn descriptors(&self) -> Vec<RawFd>;
}
