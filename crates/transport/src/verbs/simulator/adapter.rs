//! A simulated fabric whose adapters are as strict as hardware, and stricter than Soft-RoCE. A breach of the verbs
//! contract is a panic.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmpi_control::rdma::Probe;
use slab::Slab;

use crate::span::{RawSpan, RawSpanMut, Span};
use crate::verbs::device::{
    Access, Action, Completion, Data, Device, Doorbell, MemoryRegion, Path, QpCapabilities,
    QueuePair, Receive, Service, WorkRequest,
};
use crate::verbs::pool::GRH_BYTES;

/// What mlx5 locks for an entry of a send queue and of a completion queue.
const SEND_ENTRY_BYTES: usize = 256;
const COMPLETION_BYTES: usize = 64;

#[derive(Clone)]
pub struct Model {
    /// Only the GID and the P_Key that it names work.
    pub probe: Probe,
    pub max_inline_bytes: usize,
}

struct Request {
    id: u64,
    action: Action,
    /// Data that is not inline is read only when the request is carried out.
    data: Result<(RawSpan, u32), Vec<u8>>,
    is_signalled: bool,
}

struct Queue {
    number: u32,
    capabilities: QpCapabilities,
    service: Option<Service>,
    receives: VecDeque<(u64, RawSpanMut)>,
    requests: VecDeque<Request>,
    /// How many of the last requests wait for their doorbell.
    unrung: usize,
    /// Entries in use, and how many of them are done but not yet covered by a signalled completion.
    used: usize,
    unsignalled: usize,
}

#[derive(Default)]
pub struct Node {
    queues: Slab<Queue>,
    shared_receives: VecDeque<(u64, RawSpanMut)>,
    /// Each with its queue and the entries that polling it frees.
    completions: VecDeque<(Completion, usize, usize)>,
    capacity: usize,
    regions: HashMap<u32, (Range<usize>, Access)>,
    paths: Vec<Path>,
    made: u32,
    /// The two ends of the completion channel, if a rank may sleep on it.
    channel: Option<(UnixDatagram, UnixDatagram)>,
    is_armed: bool,
    is_closed: bool,
    pub outage: Option<&'static str>,
    pub locked_bytes: usize,
    pub most_connections: usize,
    /// How often an RC message has found no receive.
    pub not_ready: usize,
    pub doorbells: usize,
    pub requests: usize,
}

pub struct Fabric {
    pub now: Duration,
    pub random: fastrand::Rng,
    /// The chance that a datagram is lost, and that it is doubled or delayed.
    pub loss: f64,
    pub models: Vec<Model>,
    pub nodes: Vec<Node>,
    transmitted: u64,
    /// By when they arrive.
    wire: BTreeMap<(Duration, u64), Datagram>,
}

/// The node, queue pair and Q_Key that it is for, and its bytes.
type Datagram = (usize, u32, u32, Vec<u8>);

impl Node {
    #[cfg(feature = "simulator")]
    pub fn add_channel(&mut self) -> io::Result<()> {
        self.channel
            .insert(UnixDatagram::pair()?)
            .1
            .set_nonblocking(true)
    }

    fn check_key(&self, key: u32, address: usize, len: usize, allowed: &[Access]) {
        let (region, access) = self.regions.get(&key).expect("the key is registered");
        assert!(
            region.start <= address && address + len <= region.end,
            "out of bounds"
        );
        assert!(allowed.contains(access), "{access:?} does not allow this");
    }

    fn complete(&mut self, id: u64, queue: usize, bytes: usize, immediate: u32, frees: usize) {
        assert!(
            self.completions.len() < self.capacity,
            "the completion queue overran"
        );
        self.completions.push_back((
            Completion {
                id,
                queue_number: self.queues[queue].number,
                outcome: Ok(bytes),
                immediate,
            },
            queue,
            frees,
        ));
        if let Some((ours, _)) = self
            .channel
            .as_ref()
            .filter(|_| std::mem::take(&mut self.is_armed))
        {
            ours.send(&[0]).unwrap();
        }
    }

    fn queue_numbered(&self, number: u32) -> Option<usize> {
        self.queues
            .iter()
            .find(|(_, queue)| queue.number == number)
            .map(|(handle, _)| handle)
    }
}

fn land(slot: RawSpanMut, bytes: &[u8]) {
    assert!(bytes.len() <= slot.len(), "the receive is too short");
    slot.copy_from(bytes.into());
}

fn to_vec(memory: Span) -> Vec<u8> {
    let mut bytes = Vec::new();
    memory.append_to(&mut bytes);
    bytes
}

impl Fabric {
    pub fn new(seed: u64, loss: f64, models: Vec<Model>) -> Arc<Mutex<Self>> {
        let nodes = models.iter().map(|_| Node::default()).collect();
        Arc::new(Mutex::new(Self {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            loss,
            models,
            nodes,
            transmitted: 0,
            wire: BTreeMap::new(),
        }))
    }

    fn mtu(&self, node: usize) -> usize {
        self.models[node].probe.address.mtu.into()
    }

    fn destination(&self, from: usize, path: &Path) -> usize {
        let own = &self.models[from].probe;
        let to = if own.address.is_infiniband {
            usize::from(path.lid) - 1
        } else {
            u16::from_be_bytes([0, 1].map(|i| path.global.expect("RoCE needs a route").gid[14 + i]))
                .into()
        };
        let other = &self.models[to].probe.address;
        match path.global {
            Some(route) => {
                assert!(
                    route.gid == other.gid
                        && route.source_gid_index == own.gid_index
                        && route.hop_limit > 1
                )
            }
            None => {
                assert!(!own.address.needs_global_route && !other.needs_global_route)
            }
        }
        to
    }

    /// Puts a datagram on the wire, where anything may happen to it.
    pub fn transmit(&mut self, to: usize, number: u32, qkey: u32, bytes: Vec<u8>) {
        let copies = usize::from(self.random.f64() >= self.loss)
            + usize::from(self.random.f64() < self.loss / 4.0);
        for _ in 0..copies {
            let delay = if self.random.f64() < self.loss / 2.0 {
                self.random.u64(..30_000)
            } else {
                1
            };
            self.transmitted += 1;
            let key = (self.now + Duration::from_micros(delay), self.transmitted);
            self.wire.insert(key, (to, number, qkey, bytes.clone()));
        }
    }

    /// Lets time pass, and the adapters work.
    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        while let Some(entry) = self
            .wire
            .first_entry()
            .filter(|entry| entry.key().0 <= self.now)
        {
            let (to, number, qkey, bytes) = entry.remove();
            let node = &mut self.nodes[to];
            let Some(queue) = node.queue_numbered(number) else {
                continue;
            };
            if matches!(node.queues[queue].service, Some(Service::Ud { qkey: own }) if own == qkey)
                && let Some((id, slot)) = node.queues[queue].receives.pop_front()
            {
                land(slot, &[&[0xa5; GRH_BYTES], &bytes[..]].concat());
                node.complete(id, queue, GRH_BYTES + bytes.len(), 0, 0);
            }
        }
        for from in 0..self.nodes.len() {
            let busy: Vec<usize> = self.nodes[from]
                .queues
                .iter()
                .filter(|(_, it)| !it.requests.is_empty())
                .map(|(handle, _)| handle)
                .collect();
            for queue in busy {
                (0..self.random.usize(..40)).all(|_| self.carry_out(from, queue).is_some());
            }
        }
    }

    /// Carries out the oldest request of a queue, unless its receiver is not ready.
    fn carry_out(&mut self, from: usize, handle: usize) -> Option<()> {
        let queue = &self.nodes[from].queues[handle];
        let request = queue
            .requests
            .front()
            .filter(|_| queue.requests.len() > queue.unrung)?;
        let number = queue.number;
        let service = queue.service.expect("it has been started");
        let action = request.action;
        let own = request.data.as_ref().ok().map(|(data, _)| *data);
        let bytes = request
            .data
            .as_ref()
            .map_or_else(Vec::clone, |(data, key)| {
                let allowed = &[Access::Target, Access::Lasting, Access::Pool];
                self.nodes[from].check_key(*key, data.as_ptr().addr(), data.len(), allowed);
                to_vec(*data)
            });
        match (service, action) {
            (
                Service::Ud { .. },
                Action::SendDatagram {
                    address_handle,
                    remote_number,
                    qkey,
                },
            ) => {
                let to = self.destination(from, &self.nodes[from].paths[address_handle]);
                assert!(
                    bytes.len() <= self.mtu(from).min(self.mtu(to)),
                    "the datagram is too long"
                );
                self.transmit(to, remote_number, qkey, bytes);
            }
            (
                Service::Rc {
                    path,
                    mtu,
                    reads,
                    remote_number,
                    psn,
                    ..
                },
                _,
            ) => {
                let to = self.destination(from, &path);
                assert!(
                    mtu <= self.mtu(from)
                        && bytes.len() <= self.models[from].probe.max_message_bytes
                );
                let node = Some(&mut self.nodes[to]).filter(|node| !node.is_closed)?;
                let other = node
                    .queue_numbered(remote_number)
                    .expect("the peer's queue pair exists");
                let Some(Service::Rc {
                    mtu: their_mtu,
                    reads: served,
                    remote_number: back,
                    remote_psn,
                    ..
                }) = node.queues[other].service
                else {
                    panic!("the peer cannot receive yet");
                };
                assert_eq!((their_mtu, back, remote_psn), (mtu, number, psn));
                match action {
                    Action::Read {
                        address,
                        remote_key,
                    } => {
                        assert!(
                            (1..=served).contains(&reads),
                            "the peer cannot serve that many reads"
                        );
                        let address = address as usize;
                        node.check_key(
                            remote_key,
                            address,
                            bytes.len(),
                            &[Access::Source, Access::Lasting],
                        );
                        let target = own.expect("a read cannot be inline");
                        // SAFETY: both are registered, the target for writing, and are the device's until the completion.
                        unsafe {
                            let source = RawSpan::new(
                                std::ptr::with_exposed_provenance(address),
                                bytes.len(),
                            );
                            RawSpanMut::new(target.as_ptr().cast_mut(), target.len())
                                .copy_from(source);
                        }
                    }
                    Action::Send { immediate } => {
                        node.not_ready += usize::from(node.shared_receives.is_empty());
                        let (id, slot) = node.shared_receives.pop_front()?;
                        land(slot, &bytes);
                        node.complete(id, other, bytes.len(), immediate, 0);
                    }
                    Action::SendDatagram { .. } => panic!("a datagram on RC"),
                }
            }
            _ => panic!("a UD queue pair can only send datagrams"),
        }
        let queue = &mut self.nodes[from].queues[handle];
        let request = queue.requests.pop_front()?;
        queue.unsignalled += 1;
        if request.is_signalled {
            let frees = std::mem::take(&mut queue.unsignalled);
            self.nodes[from].complete(request.id, handle, 0, 0, frees);
        }
        Some(())
    }
}

pub struct Adapter {
    pub fabric: Arc<Mutex<Fabric>>,
    pub index: usize,
}

impl Adapter {
    fn with<R>(&self, act: impl FnOnce(&mut Node, &Model) -> R) -> R {
        let fabric = &mut *self.fabric.lock().unwrap();
        act(&mut fabric.nodes[self.index], &fabric.models[self.index])
    }

    fn lock(&self, bytes: usize) -> io::Result<()> {
        self.with(|node, model| {
            if model
                .probe
                .lock_limit
                .is_some_and(|limit| node.locked_bytes + bytes > limit)
            {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            node.locked_bytes += bytes;
            Ok(())
        })
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        if let Ok(mut fabric) = self.fabric.lock() {
            fabric.nodes[self.index] = Node {
                is_closed: true,
                ..Node::default()
            };
        }
    }
}

/// The calls of the fast path are never inlined, so that an instruction count can leave them out.
impl Device for Adapter {
    fn create_queues(&mut self, completions: usize, shared_receives: usize) -> io::Result<()> {
        self.with(|node, model| {
            assert!(shared_receives == 0 || model.probe.has_shared_receive_queue);
            node.capacity = completions;
        });
        self.lock((completions + 1).next_power_of_two() * COMPLETION_BYTES)
    }

    fn register(&mut self, pages: Range<usize>, access: Access) -> io::Result<MemoryRegion> {
        assert!(!pages.is_empty());
        self.lock(pages.len())?;
        Ok(self.with(|node, _| {
            node.made += 1;
            node.regions.insert(node.made, (pages, access));
            MemoryRegion {
                handle: node.made as usize,
                local_key: node.made,
                remote_key: node.made,
            }
        }))
    }

    fn deregister(&mut self, region: MemoryRegion) {
        self.with(|node, _| {
            node.locked_bytes -= node.regions.remove(&region.local_key).unwrap().0.len()
        });
    }

    fn create_address_handle(&mut self, path: &Path) -> io::Result<usize> {
        self.with(|node, _| node.paths.push(*path));
        Ok(self.with(|node, _| node.paths.len() - 1))
    }

    fn create_queue_pair(&mut self, capabilities: QpCapabilities) -> io::Result<QueuePair> {
        // Too much inline data gives the same error as too little memory.
        if capabilities.inline_bytes > self.with(|_, model| model.max_inline_bytes) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.lock(capabilities.sends * SEND_ENTRY_BYTES)?;
        Ok(self.with(|node, _| {
            // Numbers repeat across hosts.
            node.made += 1;
            let number = node.made;
            let receives = VecDeque::new();
            let requests = VecDeque::new();
            let handle = node.queues.insert(Queue {
                number,
                capabilities,
                service: None,
                receives,
                requests,
                unrung: 0,
                used: 0,
                unsignalled: 0,
            });
            node.most_connections = node.most_connections.max(node.queues.len() - 1);
            QueuePair {
                handle,
                number,
                inline_bytes: capabilities.inline_bytes,
            }
        }))
    }

    fn start(&mut self, queue_pair: usize, pkey_index: u16, service: Service) -> io::Result<()> {
        match service {
            Service::Ud { qkey } => assert!(qkey >> 31 == 0, "that Q_Key needs privilege"),
            Service::Rc {
                psn, remote_psn, ..
            } => assert!((psn | remote_psn) >> 24 == 0, "a PSN has 24 bits"),
        }
        self.with(|node, model| {
            assert!(
                !matches!(service, Service::Rc { reads, .. } if reads > model.probe.address.max_reads),
                "too many reads"
            );
            assert_eq!(
                pkey_index, model.probe.pkey_index,
                "only that P_Key is a full member"
            );
            assert!(
                node.queues[queue_pair].service.replace(service).is_none(),
                "it was started before"
            );
        });
        Ok(())
    }

    fn destroy_queue_pair(&mut self, queue_pair: usize) {
        self.with(|node, _| {
            let queue = node.queues.remove(queue_pair);
            assert_eq!(
                queue.used, 0,
                "a queue pair is destroyed with requests under way"
            );
            node.locked_bytes -= queue.capabilities.sends * SEND_ENTRY_BYTES;
        });
    }

    #[inline(never)]
    fn post_receives(
        &mut self,
        queue_pair: Option<usize>,
        receives: &[Receive],
        local_key: u32,
    ) -> io::Result<()> {
        self.with(|node, _| {
            for &Receive { id, slot } in receives {
                node.check_key(local_key, slot.as_ptr().addr(), slot.len(), &[Access::Pool]);
                let posted = queue_pair.map_or(&mut node.shared_receives, |handle| {
                    &mut node.queues[handle].receives
                });
                debug_assert!(
                    posted.back().is_none_or(|(other, _)| *other != id),
                    "the slot is posted twice"
                );
                posted.push_back((id, slot));
            }
        });
        Ok(())
    }

    #[inline(never)]
    fn post_send(
        &mut self,
        queue_pair: usize,
        work: &WorkRequest,
        doorbell: Doorbell,
    ) -> io::Result<()> {
        self.with(|node, _| {
            let queue = &mut node.queues[queue_pair];
            queue.used += 1;
            assert!(
                queue.used <= queue.capabilities.sends,
                "the send queue overran"
            );
            let data = match work.data {
                Data::Registered { memory, local_key } => Ok((memory, local_key)),
                Data::Inline(bytes) => {
                    assert!(
                        bytes.len() <= queue.capabilities.inline_bytes,
                        "too long to go inline"
                    );
                    Err(to_vec(bytes))
                }
            };
            queue.requests.push_back(Request {
                id: work.id,
                action: work.action,
                data,
                is_signalled: work.is_signalled,
            });
            queue.unrung = if doorbell == Doorbell::Later {
                queue.unrung + 1
            } else {
                0
            };
            node.requests += 1;
            node.doorbells += usize::from(doorbell == Doorbell::Now);
        });
        Ok(())
    }

    #[inline(never)]
    fn ring(&mut self) -> io::Result<()> {
        self.with(|node, _| {
            for (_, queue) in &mut node.queues {
                node.doorbells += std::mem::take(&mut queue.unrung).min(1);
            }
        });
        Ok(())
    }

    #[inline(never)]
    fn poll(&mut self, completions: &mut Vec<Completion>) -> io::Result<()> {
        self.with(|node, _| {
            for (completion, queue, frees) in
                node.completions.drain(..node.completions.len().min(16))
            {
                node.queues[queue].used -= frees;
                completions.push(completion);
            }
        });
        Ok(())
    }

    fn arm(&mut self) -> io::Result<()> {
        self.with(|node, _| {
            while node
                .channel
                .as_ref()
                .is_some_and(|(_, theirs)| theirs.recv(&mut [0]).is_ok())
            {}
            node.is_armed = true;
        });
        Ok(())
    }

    fn check_events(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn outage(&self) -> Option<&'static str> {
        self.with(|node, _| node.outage)
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.with(|node, _| {
            node.channel
                .iter()
                .map(|(_, theirs)| theirs.as_raw_fd())
                .collect()
        })
    }
}
