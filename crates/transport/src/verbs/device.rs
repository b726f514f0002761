//! What the protocols need from an adapter. libibverbs provides it, and so does a simulator as strict as hardware.

use std::io;
use std::os::fd::RawFd;

use crate::span::{RawSpan, Span};

/// What a port says of itself once it is open.
#[derive(Clone, Copy)]
pub struct PortAttributes {
    pub mtu: usize,
    /// Set on virtual functions that cannot be reached by LID alone.
    pub needs_global_route: bool,
    pub max_message_bytes: usize,
    /// Reads that a connection may have outstanding, whether it asks for them or serves them.
    pub max_reads: u8,
    /// How much more memory this process may lock, if there is a limit.
    pub lock_limit: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Access {
    /// For sending and for being read, which read-only pages allow.
    Read,
    LocalWrite,
    /// All of the above, and for being written.
    RemoteWrite,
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

#[derive(Clone, Copy)]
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
    Send,
    SendDatagram {
        address_handle: usize,
        remote_number: u32,
        qkey: u32,
    },
    Write {
        address: u64,
        remote_key: u32,
    },
    /// It fills the request's data.
    Read {
        address: u64,
        remote_key: u32,
    },
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub id: u64,
    pub queue_number: u32,
    /// The bytes that a receive got, or why the request failed. The other two fields are valid either way.
    pub outcome: Result<usize, &'static str>,
}

/// One open port, with one completion queue and one shared receive queue. Dropping it stops all access to memory.
pub trait Device: Send + 'static {
    fn attributes(&self) -> PortAttributes;
    /// Makes those two queues. It comes before any queue pair.
    fn create_queues(&mut self, completions: usize, shared_receives: usize) -> io::Result<()>;
    /// `memory` must be a writable span, unless the access is [`Access::Read`].
    fn register(&mut self, memory: RawSpan, access: Access) -> io::Result<MemoryRegion>;
    fn deregister(&mut self, region: MemoryRegion);
    fn create_address_handle(&mut self, path: &Path) -> io::Result<usize>;
    fn create_queue_pair(&mut self, capabilities: QpCapabilities) -> io::Result<QueuePair>;
    /// Takes a new queue pair to the ready-to-send state.
    fn start(&mut self, queue_pair: usize, pkey_index: u16, service: Service) -> io::Result<()>;
    fn destroy_queue_pair(&mut self, queue_pair: usize);
    /// Posts to a UD queue pair, or to the shared queue. The device owns `slot` until its completion.
    fn post_receive(
        &mut self,
        queue_pair: Option<usize>,
        id: u64,
        slot: RawSpan,
        local_key: u32,
    ) -> io::Result<()>;
    fn post_send(&mut self, queue_pair: usize, request: &WorkRequest) -> io::Result<()>;
    /// Appends a few completions.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> io::Result<()>;
    /// Makes the next completion show on a descriptor.
    fn arm(&mut self) -> io::Result<()>;
    /// Drains the asynchronous events. One that the job cannot survive is an error.
    fn check_events(&mut self) -> io::Result<()>;
    fn descriptors(&self) -> Vec<RawFd>;
}
