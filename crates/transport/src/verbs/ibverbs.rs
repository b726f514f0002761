//! The [`Device`] that libibverbs provides.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::mem::{MaybeUninit, zeroed};
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, null_mut};

use rmpi_control::system;
use rmpi_verbs::sys::*;
use rmpi_verbs::{Context, Library, Probe, done, made};
use slab::Slab;

use super::device::{
    Access, Action, Completion, Data, Device, Doorbell, MemoryRegion, Path, QpCapabilities,
    QueuePair, Receive, Service, WorkRequest,
};
use crate::span::Span;

const COMPLETIONS_PER_POLL: usize = 16;
/// RoCE asks for the peer's hardware address once a try, and that packet can be lost like any other.
const RESOLVE_TRIES: usize = 5;

/// An open port. It owns every object made on it, and a null pointer is one not made yet.
pub struct Adapter {
    context: Context,
    library: Library,
    operations: ibv_context_ops,
    channel: *mut ibv_comp_channel,
    completions: *mut ibv_cq,
    shared_receives: *mut ibv_srq,
    queue_pairs: Slab<*mut ibv_qp>,
    regions: Slab<*mut ibv_mr>,
    address_handles: Vec<*mut ibv_ah>,
    has_relaxed_ordering: bool,
    /// What peers have been told of the port.
    probe: Probe,
    outage: Option<&'static str>,
    /// Requests that wait for a doorbell, all for one queue pair.
    waiting: Vec<Waiting>,
    waiting_queue_pair: usize,
    receives: Vec<(ibv_recv_wr, ibv_sge)>,
}

/// A work request with all that it points to. The pointers are set only as it is posted.
struct Waiting {
    request: ibv_send_wr,
    entry: ibv_sge,
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for Adapter {}

fn resolving<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let is_final = |result: &io::Result<T>| {
        !result
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::TimedOut)
    };
    (1..RESOLVE_TRIES)
        .map(|_| attempt())
        .find(is_final)
        .unwrap_or_else(attempt)
}

fn entry(data: Span, lkey: u32) -> ibv_sge {
    ibv_sge {
        addr: data.as_ptr().expose_provenance() as u64,
        length: data.len() as u32,
        lkey,
    }
}

/// What a failed completion's status means.
fn failure(status: u32) -> &'static str {
    match status {
        IBV_WC_RETRY_EXC_ERR => {
            "the peer's adapter does not answer (transport retry counter exceeded)"
        }
        IBV_WC_REM_ACCESS_ERR => {
            "the peer's adapter has refused a read or a write (remote access error)"
        }
        IBV_WC_LOC_PROT_ERR => "the adapter has refused a buffer (local protection error)",
        IBV_WC_LOC_LEN_ERR => "a message was too long (local length error)",
        IBV_WC_WR_FLUSH_ERR => "the queue pair has failed (work request flushed)",
        _ => "a work request has failed",
    }
}

impl Adapter {
    pub fn new(context: Context, probe: Probe, has_relaxed_ordering: bool) -> io::Result<Self> {
        let library = *context.library();
        // SAFETY: the context is open.
        let (operations, channel) = unsafe {
            let channel = (library.ibv_create_comp_channel)(context.raw());
            let channel = made("ibv_create_comp_channel", channel)?;
            ((*context.raw()).ops, channel)
        };
        let adapter = Self {
            context,
            library,
            operations,
            channel,
            completions: null_mut(),
            shared_receives: null_mut(),
            queue_pairs: Slab::new(),
            regions: Slab::new(),
            address_handles: Vec::new(),
            has_relaxed_ordering,
            probe,
            outage: None,
            waiting: Vec::new(),
            waiting_queue_pair: 0,
            receives: Vec::new(),
        };
        for descriptor in adapter.descriptors() {
            // SAFETY: the descriptors are the adapter's own.
            system::set_nonblocking(&unsafe { BorrowedFd::borrow_raw(descriptor) })?;
        }
        Ok(adapter)
    }

    /// What is wrong with the port now. Entries of its tables that are not in use may come and go.
    fn examine_port(&self) -> Option<&'static str> {
        let port = self.context.port_attributes().ok();
        let Some(port) = port.filter(|port| port.state >= IBV_PORT_ACTIVE) else {
            return Some("the port went down\n  Check its cable, switch port and driver.");
        };
        let Probe {
            address,
            gid_index,
            pkey_index,
            ..
        } = self.probe;
        let is_same = (!address.is_infiniband || port.lid == address.lid)
            && self.context.gid(gid_index) == Some(address.gid)
            && self.context.pkey(pkey_index) == Some(address.pkey);
        (!is_same).then_some(
            "the port's LID, GID or P_Key has changed\n  \
             Start the job again when the subnet manager or the interface has settled.",
        )
    }

    /// `work` as libibverbs wants it, with its one entry beside it.
    #[inline]
    fn request(&self, work: &WorkRequest) -> (ibv_send_wr, ibv_sge) {
        let (entry, inline_flag) = match work.data {
            Data::Inline(bytes) => (entry(bytes, 0), IBV_SEND_INLINE),
            Data::Registered { memory, local_key } => (entry(memory, local_key), 0),
        };
        // SAFETY: zeros are valid for this plain struct.
        let mut request: ibv_send_wr = unsafe { zeroed() };
        request.wr_id = work.id;
        // To some adapters an entry of no bytes means 2 GiB.
        request.num_sge = (entry.length > 0).into();
        request.send_flags = inline_flag | (u32::from(work.is_signalled) * IBV_SEND_SIGNALED);
        match work.action {
            Action::Send { immediate } => {
                request.opcode = IBV_WR_SEND_WITH_IMM;
                request.imm_data = immediate;
            }
            Action::SendDatagram {
                address_handle,
                remote_number,
                qkey,
            } => {
                request.opcode = IBV_WR_SEND;
                request.wr.ud = ibv_send_ud {
                    ah: self.address_handles[address_handle],
                    remote_qpn: remote_number,
                    remote_qkey: qkey,
                };
            }
            Action::Read {
                address,
                remote_key,
            }
            | Action::Write {
                address,
                remote_key,
            } => {
                request.opcode = match work.action {
                    Action::Read { .. } => IBV_WR_RDMA_READ,
                    _ => IBV_WR_RDMA_WRITE,
                };
                request.wr.rdma = ibv_send_rdma {
                    remote_addr: address,
                    rkey: remote_key,
                };
            }
        }
        (request, entry)
    }

    /// # Safety
    /// `requests` must start a valid list. It is copied during the call, with its inline data, and other data is used
    /// only through its registration.
    #[inline]
    unsafe fn post(&self, queue_pair: usize, requests: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: the caller's, and the queue pair is alive.
        done("ibv_post_send", unsafe {
            (self.operations.post_send)(self.queue_pairs[queue_pair], requests, &mut null_mut())
        })
    }

    fn address_attributes(&self, path: &Path) -> ibv_ah_attr {
        // SAFETY: zeros are valid for this plain struct.
        let mut attributes: ibv_ah_attr = unsafe { zeroed() };
        attributes.dlid = path.lid;
        attributes.sl = path.service_level;
        attributes.port_num = self.context.port();
        if let Some(route) = path.global {
            attributes.is_global = 1;
            attributes.grh = ibv_global_route {
                dgid: ibv_gid(route.gid),
                flow_label: 0,
                sgid_index: route.source_gid_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            };
        }
        attributes
    }
}

impl Device for Adapter {
    fn create_queues(&mut self, completions: usize, shared_receives: usize) -> io::Result<()> {
        let attr = ibv_srq_attr {
            max_wr: shared_receives as u32,
            max_sge: 1,
            srq_limit: 0,
        };
        let mut attributes = ibv_srq_init_attr {
            srq_context: null_mut(),
            attr,
        };
        let Self {
            library, context, ..
        } = self;
        // SAFETY: the context, channel and domain are alive.
        unsafe {
            let queue = (library.ibv_create_cq)(
                context.raw(),
                completions as c_int,
                null_mut(),
                self.channel,
                0,
            );
            self.completions = made(&format!("ibv_create_cq of {completions} entries"), queue)?;
            if shared_receives > 0 {
                let queue = (library.ibv_create_srq)(context.domain(), &mut attributes);
                self.shared_receives = made("ibv_create_srq", queue)?;
            }
        }
        Ok(())
    }

    fn register(&mut self, pages: Range<usize>, access: Access) -> io::Result<MemoryRegion> {
        let flags = match access {
            Access::Source => IBV_ACCESS_REMOTE_READ,
            Access::Target | Access::Pool => IBV_ACCESS_LOCAL_WRITE,
            Access::Lasting => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ,
            Access::Window => {
                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
            }
        };
        // Data is read only after a completion, so it may land in any order, and many hosts need that for full bandwidth.
        // But with older drivers it makes a registration take 280 µs.
        let is_relaxed =
            self.has_relaxed_ordering && matches!(access, Access::Lasting | Access::Pool);
        let domain = self.context.domain();
        let start = ptr::with_exposed_provenance_mut(pages.start);
        // SAFETY: the domain is alive, and the kernel checks the pages. Registering them changes no byte.
        unsafe {
            let region = match self.library.ibv_reg_mr_iova2.filter(|_| is_relaxed) {
                // Only this form takes an optional flag, and drops it on a kernel that would refuse it.
                Some(register) => register(
                    domain,
                    start,
                    pages.len(),
                    pages.start as u64,
                    flags | IBV_ACCESS_RELAXED_ORDERING,
                ),
                None => (self.library.ibv_reg_mr)(domain, start, pages.len(), flags as c_int),
            };
            let region = made("ibv_reg_mr", region)?;
            Ok(MemoryRegion {
                handle: self.regions.insert(region),
                local_key: (*region).lkey,
                remote_key: (*region).rkey,
            })
        }
    }

    fn deregister(&mut self, region: MemoryRegion) {
        // SAFETY: it leaves the slab, so it is freed once.
        unsafe { (self.library.ibv_dereg_mr)(self.regions.remove(region.handle)) };
    }

    fn create_address_handle(&mut self, path: &Path) -> io::Result<usize> {
        let mut attributes = self.address_attributes(path);
        let handle = resolving(|| {
            // SAFETY: the domain is alive.
            made("ibv_create_ah", unsafe {
                (self.library.ibv_create_ah)(self.context.domain(), &mut attributes)
            })
        })?;
        self.address_handles.push(handle);
        Ok(self.address_handles.len() - 1)
    }

    fn create_queue_pair(&mut self, capabilities: QpCapabilities) -> io::Result<QueuePair> {
        let is_ud = capabilities.receives > 0;
        let mut attributes = ibv_qp_init_attr {
            qp_context: null_mut(),
            send_cq: self.completions,
            recv_cq: self.completions,
            srq: if is_ud {
                null_mut()
            } else {
                self.shared_receives
            },
            cap: ibv_qp_cap {
                max_send_wr: capabilities.sends as u32,
                max_recv_wr: capabilities.receives as u32,
                max_send_sge: 1,
                max_recv_sge: is_ud.into(),
                max_inline_data: capabilities.inline_bytes as u32,
            },
            qp_type: if is_ud { IBV_QPT_UD } else { IBV_QPT_RC },
            sq_sig_all: self.context.signals_all_sends().into(),
        };
        // SAFETY: the domain and the queues are alive, and outlive the queue pair.
        unsafe {
            let queue_pair = made(
                "ibv_create_qp",
                (self.library.ibv_create_qp)(self.context.domain(), &mut attributes),
            )?;
            let inline_bytes = attributes.cap.max_inline_data as usize;
            Ok(QueuePair {
                handle: self.queue_pairs.insert(queue_pair),
                number: (*queue_pair).qp_num,
                inline_bytes,
            })
        }
    }

    fn start(&mut self, queue_pair: usize, pkey_index: u16, service: Service) -> io::Result<()> {
        // SAFETY: zeros are valid for this plain struct.
        let mut it: ibv_qp_attr = unsafe { zeroed() };
        it.pkey_index = pkey_index;
        it.port_num = self.context.port();
        let [init, receive, send] = match service {
            Service::Ud { qkey } => {
                it.qkey = qkey;
                [IBV_QP_QKEY, 0, 0]
            }
            Service::Rc {
                path,
                mtu,
                reads,
                remote_number,
                remote_psn,
                psn,
            } => {
                it.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
                it.ah_attr = self.address_attributes(&path);
                it.path_mtu = (mtu / 128).ilog2();
                it.dest_qp_num = remote_number;
                it.rq_psn = remote_psn;
                it.sq_psn = psn;
                it.max_dest_rd_atomic = reads;
                it.max_rd_atomic = reads;
                // Credits keep a receiver from being full, but it would be tried every 0.04 ms for ever. A silent one is
                // tried 8 times, 0.54 s apart.
                it.min_rnr_timer = 4;
                it.rnr_retry = 7;
                it.timeout = 17;
                it.retry_cnt = 7;
                let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
                [
                    IBV_QP_ACCESS_FLAGS,
                    peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
                ]
            }
        };
        for (state, mask) in [
            (IBV_QPS_INIT, init | IBV_QP_PKEY_INDEX | IBV_QP_PORT),
            (IBV_QPS_RTR, receive),
            (IBV_QPS_RTS, send | IBV_QP_SQ_PSN),
        ] {
            it.qp_state = state;
            let queue_pair = self.queue_pairs[queue_pair];
            let mask = (mask | IBV_QP_STATE) as c_int;
            resolving(|| {
                // SAFETY: the queue pair is alive.
                done("ibv_modify_qp", unsafe {
                    (self.library.ibv_modify_qp)(queue_pair, &mut it, mask)
                })
            })?;
        }
        Ok(())
    }

    fn destroy_queue_pair(&mut self, queue_pair: usize) {
        // SAFETY: it leaves the slab, so it is freed once.
        unsafe { (self.library.ibv_destroy_qp)(self.queue_pairs.remove(queue_pair)) };
    }

    fn post_receives(
        &mut self,
        queue_pair: Option<usize>,
        receives: &[Receive],
        local_key: u32,
    ) -> io::Result<()> {
        self.receives.clear();
        self.receives.extend(receives.iter().map(|receive| {
            let request = ibv_recv_wr {
                wr_id: receive.id,
                next: null_mut(),
                sg_list: null_mut(),
                num_sge: 1,
            };
            (request, entry(receive.slot.span(), local_key))
        }));
        let mut first = null_mut();
        for (request, entry) in self.receives.iter_mut().rev() {
            request.sg_list = entry;
            request.next = std::mem::replace(&mut first, request);
        }
        let mut refused = null_mut();
        // SAFETY: the queues are alive, the list is copied during the call, and the key bounds what is written.
        done("ibv_post_recv", unsafe {
            match (queue_pair, self.operations.post_srq_recv) {
                (Some(handle), _) => {
                    (self.operations.post_recv)(self.queue_pairs[handle], first, &mut refused)
                }
                (None, Some(post)) => post(self.shared_receives, first, &mut refused),
                (None, None) => nix::libc::EOPNOTSUPP,
            }
        })
    }

    #[inline]
    fn post_send(
        &mut self,
        queue_pair: usize,
        work: &WorkRequest,
        doorbell: Doorbell,
    ) -> io::Result<()> {
        let (mut request, mut entry) = self.request(work);
        // Inline data lives only as long as this call.
        let may_wait = doorbell == Doorbell::Later && matches!(work.data, Data::Registered { .. });
        if !may_wait || queue_pair != self.waiting_queue_pair {
            self.ring()?;
        }
        if !may_wait {
            request.sg_list = &mut entry;
            // SAFETY: the request and its entry are alive, and so is the span of any inline data.
            return unsafe { self.post(queue_pair, &mut request) };
        }
        self.waiting.push(Waiting { request, entry });
        self.waiting_queue_pair = queue_pair;
        Ok(())
    }

    #[inline]
    fn ring(&mut self) -> io::Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let mut first = null_mut();
        for Waiting { request, entry } in self.waiting.iter_mut().rev() {
            request.sg_list = entry;
            request.next = std::mem::replace(&mut first, request);
        }
        // SAFETY: the list lies in `waiting`, with its entries.
        let posted = unsafe { self.post(self.waiting_queue_pair, first) };
        self.waiting.clear();
        posted
    }

    #[inline]
    fn poll(&mut self, completions: &mut Vec<Completion>) -> io::Result<()> {
        let mut found = MaybeUninit::<[ibv_wc; COMPLETIONS_PER_POLL]>::uninit();
        let found = found.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue is alive, and there is room for that many.
        let count = unsafe {
            (self.operations.poll_cq)(self.completions, COMPLETIONS_PER_POLL as c_int, found)
        };
        done("ibv_poll_cq", count.min(0))?;
        // SAFETY: that many were written. Only fields that are valid for the status and the opcode are read.
        completions.extend((0..count as usize).map(|index| unsafe {
            let it = found.add(index);
            let (outcome, immediate) = match (*it).status {
                IBV_WC_SUCCESS if (*it).opcode != IBV_WC_RECV => (Ok(0), 0),
                IBV_WC_SUCCESS if (*it).wc_flags & IBV_WC_WITH_IMM == 0 => {
                    (Ok((*it).byte_len as usize), 0)
                }
                IBV_WC_SUCCESS => (Ok((*it).byte_len as usize), (*it).imm_data),
                status => (Err(failure(status)), 0),
            };
            Completion {
                id: (*it).wr_id,
                queue_number: (*it).qp_num,
                outcome,
                immediate,
            }
        }));
        Ok(())
    }

    fn arm(&mut self) -> io::Result<()> {
        // SAFETY: the channel and the queue are alive, and the channel has no other queue.
        unsafe {
            while (self.library.ibv_get_cq_event)(self.channel, &mut null_mut(), &mut null_mut())
                == 0
            {
                (self.library.ibv_ack_cq_events)(self.completions, 1);
            }
            done(
                "ibv_req_notify_cq",
                (self.operations.req_notify_cq)(self.completions, 0),
            )
        }
    }

    fn check_events(&mut self) -> io::Result<()> {
        let mut has_news = self.outage.is_some();
        let mut event = ibv_async_event {
            element: 0,
            event_type: 0,
        };
        // SAFETY: the context is alive.
        while unsafe { (self.library.ibv_get_async_event)(self.context.raw(), &mut event) } == 0 {
            let kind = event.event_type;
            // SAFETY: the event has just been got.
            unsafe { (self.library.ibv_ack_async_event)(&mut event) };
            // A queue pair's failure shows in the completions of the next send from either end, which say whose it was.
            if [IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR].contains(&kind) {
                return Err(io::Error::other(format!(
                    "the adapter failed (event {kind})\n  See this node's kernel log."
                )));
            }
            has_news = true;
        }
        if has_news {
            self.outage = self.examine_port();
        }
        Ok(())
    }

    fn outage(&self) -> Option<&'static str> {
        self.outage
    }

    fn descriptors(&self) -> Vec<RawFd> {
        // SAFETY: both are alive.
        unsafe { vec![(*self.channel).fd, (*self.context.raw()).async_fd] }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        /// Destroys the objects that were made.
        ///
        /// # Safety
        /// Each is null, or alive and not used again.
        unsafe fn destroy<T>(
            objects: impl IntoIterator<Item = *mut T>,
            verb: unsafe extern "C" fn(*mut T) -> c_int,
        ) {
            for object in objects.into_iter().filter(|object| !object.is_null()) {
                // SAFETY: the caller's.
                unsafe { verb(object) };
            }
        }
        let library = &self.library;
        // SAFETY: each is destroyed once, children before their parents, and every event has been acknowledged.
        unsafe {
            destroy(self.queue_pairs.drain(), library.ibv_destroy_qp);
            destroy(self.address_handles.drain(..), library.ibv_destroy_ah);
            destroy(self.regions.drain(), library.ibv_dereg_mr);
            destroy([self.shared_receives], library.ibv_destroy_srq);
            destroy([self.completions], library.ibv_destroy_cq);
            destroy([self.channel], library.ibv_destroy_comp_channel);
        }
    }
}
