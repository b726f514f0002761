//! The [`Device`] of one node of a simulated fabric. It is as strict as hardware, and stricter than Soft-RoCE: a breach
//! of the verbs contract is a panic.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

use super::fabric::{Fabric, Model, Node, Queue, Request, to_vec};
use crate::verbs::device::{
    Access, Completion, Data, Device, Doorbell, MemoryRegion, Path, QpCapabilities, QueuePair,
    Receive, Service, WorkRequest,
};

/// What mlx5 locks for an entry of a send queue and of a completion queue.
const SEND_ENTRY_BYTES: usize = 256;
const COMPLETION_BYTES: usize = 64;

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
                unlanded: Vec::new(),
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
