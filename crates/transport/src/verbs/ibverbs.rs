//! The only caller of libibverbs.
//!
//! Its conventions differ: constructors return null and set `errno`; post, modify and destroy return the error number;
//! polling returns a negative. Each has one wrapper here, whose errors name the verb.

use std::ffi::{CStr, c_int};
use std::io::{self, ErrorKind};
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;

use nix::libc;
use rdma_sys::*;
use rmpi_control::{ports::Port, system};
use slab::Slab;

use super::device::{
    Access, Action, Completion, Data, Device, MemoryRegion, Path, PortAttributes, QpCapabilities,
    QueuePair, Service, WorkRequest,
};
use crate::span::{RawSpan, Span};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings leave out.
const GRH_REQUIRED: u8 = 1;
const COMPLETIONS_PER_POLL: usize = 16;
/// RoCE asks for the peer's hardware address once a try, and that packet can be lost like any other.
const RESOLVE_TRIES: usize = 5;

/// An open port. It owns every object made on it, and a null pointer is one not made yet.
pub struct Adapter {
    context: *mut ibv_context,
    domain: *mut ibv_pd,
    channel: *mut ibv_comp_channel,
    completions: *mut ibv_cq,
    shared_receives: *mut ibv_srq,
    queue_pairs: Slab<*mut ibv_qp>,
    regions: Slab<*mut ibv_mr>,
    address_handles: Vec<*mut ibv_ah>,
    port: u8,
    attributes: PortAttributes,
    /// The indices of the GID and the P_Key in use, and what peers have been told of the port.
    watched: Option<((u8, u16), PortAddress)>,
}

/// A LID, a GID and a P_Key.
type PortAddress = (u16, [u8; 16], u16);

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for Adapter {}

fn named(verb: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{verb}: {error}"))
}

fn made<T>(verb: &str, object: *mut T) -> io::Result<*mut T> {
    if object.is_null() {
        Err(named(verb, io::Error::last_os_error()))
    } else {
        Ok(object)
    }
}

fn done(verb: &str, status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(named(verb, io::Error::last_os_error())),
        _ => Err(named(verb, io::Error::from_raw_os_error(status.abs()))),
    }
}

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

impl Adapter {
    pub fn open(port: &Port) -> io::Result<Self> {
        let mut adapter = Self {
            context: open_context(&port.device)?,
            domain: null_mut(),
            channel: null_mut(),
            completions: null_mut(),
            shared_receives: null_mut(),
            queue_pairs: Slab::new(),
            regions: Slab::new(),
            address_handles: Vec::new(),
            port: port.number,
            attributes: PortAttributes {
                mtu: 0,
                needs_global_route: false,
                max_message_bytes: 0,
                max_reads: 0,
                lock_limit: None,
            },
            watched: None,
        };
        // SAFETY: the context is open, and the descriptors are the objects' own.
        unsafe {
            adapter.domain = made("ibv_alloc_pd", ibv_alloc_pd(adapter.context))?;
            adapter.channel = made(
                "ibv_create_comp_channel",
                ibv_create_comp_channel(adapter.context),
            )?;
            for descriptor in adapter.descriptors() {
                system::set_nonblocking(&BorrowedFd::borrow_raw(descriptor))?;
            }
        }
        let attributes = adapter.port_attributes()?;
        // SAFETY: the context is open, and zeros are a valid `ibv_device_attr`.
        let device = unsafe {
            let mut device: ibv_device_attr = zeroed();
            done(
                "ibv_query_device",
                ibv_query_device(adapter.context, &mut device),
            )
            .map(|()| device)?
        };
        adapter.attributes = PortAttributes {
            mtu: 128
                << attributes
                    .active_mtu
                    .clamp(ibv_mtu::IBV_MTU_256, ibv_mtu::IBV_MTU_4096),
            needs_global_route: attributes.flags & GRH_REQUIRED != 0,
            max_message_bytes: attributes.max_msg_sz as usize,
            max_reads: device
                .max_qp_rd_atom
                .min(device.max_qp_init_rd_atom)
                .clamp(0, u8::MAX.into()) as u8,
            lock_limit: system::memory_lock_limit(),
        };
        Ok(adapter)
    }

    fn port_attributes(&self) -> io::Result<ibv_port_attr> {
        // SAFETY: the context is open, and zeros are a valid `ibv_port_attr`.
        unsafe {
            let mut attributes: ibv_port_attr = zeroed();
            done(
                "ibv_query_port",
                ___ibv_query_port(self.context, self.port, &mut attributes),
            )
            .map(|()| attributes)
        }
    }

    fn port_address(&self, (gid_index, pkey_index): (u8, u16)) -> Option<PortAddress> {
        let lid = self.port_attributes().ok()?.lid;
        let mut gid = ibv_gid { raw: [0; 16] };
        let mut pkey = 0;
        // SAFETY: the context is open, and any bytes are a valid GID.
        unsafe {
            let has_gid = ibv_query_gid(self.context, self.port, gid_index.into(), &mut gid) == 0;
            (has_gid && ibv_query_pkey(self.context, self.port, pkey_index.into(), &mut pkey) == 0)
                .then_some((lid, gid.raw, pkey))
        }
    }

    /// Makes it a failure if the LID or one of these entries changes. Other entries may come and go.
    pub fn watch_address(&mut self, gid_index: u8, pkey_index: u16) {
        let indices = (gid_index, pkey_index);
        self.watched = self.port_address(indices).map(|address| (indices, address));
    }

    fn address_attributes(&self, path: &Path) -> ibv_ah_attr {
        // SAFETY: zeros are valid for this plain struct.
        let mut attributes: ibv_ah_attr = unsafe { zeroed() };
        (attributes.dlid, attributes.sl, attributes.port_num) =
            (path.lid, path.service_level, self.port);
        if let Some(route) = path.global {
            attributes.is_global = 1;
            attributes.grh = ibv_global_route {
                dgid: ibv_gid { raw: route.gid },
                flow_label: 0,
                sgid_index: route.source_gid_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            };
        }
        attributes
    }
}

fn open_context(name: &str) -> io::Result<*mut ibv_context> {
    // SAFETY: the list has `count` valid entries with valid names, and an open device outlives its list.
    unsafe {
        // Before Linux 5.12, a fork could otherwise move registered pages to the child. If another library has
        // registered memory already it is too late, and the program lives with that library's choice.
        if ibv_is_fork_initialized() == IBV_FORK_DISABLED && ibv_fork_init() != 0 {
            tracing::warn!("ibv_fork_init failed, so a rank must not fork");
        }
        let mut count = 0;
        let list = made("ibv_get_device_list", ibv_get_device_list(&mut count))?;
        let devices = std::slice::from_raw_parts(list, count.max(0) as usize);
        let context = match devices
            .iter()
            .find(|it| CStr::from_ptr(ibv_get_device_name(**it)).to_bytes() == name.as_bytes())
        {
            Some(device) => made("ibv_open_device", ibv_open_device(*device)),
            None => Err(io::Error::other("libibverbs does not list this adapter")),
        };
        ibv_free_device_list(list);
        context
    }
}

impl Device for Adapter {
    fn attributes(&self) -> PortAttributes {
        self.attributes
    }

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
        // SAFETY: the context, channel and domain are alive.
        unsafe {
            let queue = ibv_create_cq(
                self.context,
                completions as c_int,
                null_mut(),
                self.channel,
                0,
            );
            self.completions = made(&format!("ibv_create_cq of {completions} entries"), queue)?;
            self.shared_receives = made(
                "ibv_create_srq",
                ibv_create_srq(self.domain, &mut attributes),
            )?;
        }
        Ok(())
    }

    fn register(&mut self, memory: RawSpan, access: Access) -> io::Result<MemoryRegion> {
        use ibv_access_flags as Flags;
        let flags = match access {
            Access::Read => Flags::IBV_ACCESS_REMOTE_READ,
            Access::LocalWrite => Flags::IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteWrite => {
                Flags::IBV_ACCESS_LOCAL_WRITE
                    | Flags::IBV_ACCESS_REMOTE_WRITE
                    | Flags::IBV_ACCESS_REMOTE_READ
            }
        };
        // Data is read only after a completion, so it may land in any order. Many hosts need that for full bandwidth.
        let flags = (flags | Flags::IBV_ACCESS_RELAXED_ORDERING).0;
        let start = memory.as_ptr().cast_mut();
        // SAFETY: the span's maker vouches for the memory until its operation ends, which deregisters it.
        unsafe {
            // Only this form takes an optional flag, and drops it on a kernel that would refuse it.
            let region = ibv_reg_mr_iova2(
                self.domain,
                start.cast(),
                memory.len(),
                start.addr() as u64,
                flags,
            );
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
        unsafe { ibv_dereg_mr(self.regions.remove(region.handle)) };
    }

    fn create_address_handle(&mut self, path: &Path) -> io::Result<usize> {
        let mut attributes = self.address_attributes(path);
        let handle = resolving(|| {
            // SAFETY: the domain is alive.
            made("ibv_create_ah", unsafe {
                ibv_create_ah(self.domain, &mut attributes)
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
            qp_type: if is_ud {
                ibv_qp_type::IBV_QPT_UD
            } else {
                ibv_qp_type::IBV_QPT_RC
            },
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queues are alive, and outlive the queue pair.
        unsafe {
            let queue_pair = made("ibv_create_qp", ibv_create_qp(self.domain, &mut attributes))?;
            let inline_bytes = attributes.cap.max_inline_data as usize;
            Ok(QueuePair {
                handle: self.queue_pairs.insert(queue_pair),
                number: (*queue_pair).qp_num,
                inline_bytes,
            })
        }
    }

    fn start(&mut self, queue_pair: usize, pkey_index: u16, service: Service) -> io::Result<()> {
        use ibv_qp_attr_mask as Mask;
        // SAFETY: zeros are valid for this plain struct.
        let mut it: ibv_qp_attr = unsafe { zeroed() };
        (it.pkey_index, it.port_num) = (pkey_index, self.port);
        let [init, receive, send] = match service {
            Service::Ud { qkey } => {
                it.qkey = qkey;
                [Mask::IBV_QP_QKEY, Mask(0), Mask(0)]
            }
            Service::Rc {
                path,
                mtu,
                reads,
                remote_number,
                remote_psn,
                psn,
            } => {
                it.qp_access_flags = (ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
                    | ibv_access_flags::IBV_ACCESS_REMOTE_READ)
                    .0;
                it.ah_attr = self.address_attributes(&path);
                it.path_mtu = (mtu / 128).ilog2();
                it.dest_qp_num = remote_number;
                it.rq_psn = remote_psn;
                it.sq_psn = psn;
                it.max_dest_rd_atomic = reads;
                it.max_rd_atomic = reads;
                // A full receiver is tried every 0.64 ms for ever, and a silent one 8 times, 0.54 s apart.
                it.min_rnr_timer = 12;
                it.rnr_retry = 7;
                it.timeout = 17;
                it.retry_cnt = 7;
                let peer = Mask::IBV_QP_AV
                    | Mask::IBV_QP_PATH_MTU
                    | Mask::IBV_QP_DEST_QPN
                    | Mask::IBV_QP_RQ_PSN;
                [
                    Mask::IBV_QP_ACCESS_FLAGS,
                    peer | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER,
                    Mask::IBV_QP_TIMEOUT
                        | Mask::IBV_QP_RETRY_CNT
                        | Mask::IBV_QP_RNR_RETRY
                        | Mask::IBV_QP_MAX_QP_RD_ATOMIC,
                ]
            }
        };
        for (state, mask) in [
            (
                ibv_qp_state::IBV_QPS_INIT,
                init | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT,
            ),
            (ibv_qp_state::IBV_QPS_RTR, receive),
            (ibv_qp_state::IBV_QPS_RTS, send | Mask::IBV_QP_SQ_PSN),
        ] {
            it.qp_state = state;
            let queue_pair = self.queue_pairs[queue_pair];
            let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
            resolving(|| {
                // SAFETY: the queue pair is alive.
                done("ibv_modify_qp", unsafe {
                    ibv_modify_qp(queue_pair, &mut it, mask)
                })
            })?;
        }
        Ok(())
    }

    fn destroy_queue_pair(&mut self, queue_pair: usize) {
        // SAFETY: it leaves the slab, so it is freed once.
        unsafe { ibv_destroy_qp(self.queue_pairs.remove(queue_pair)) };
    }

    fn post_receive(
        &mut self,
        queue_pair: Option<usize>,
        id: u64,
        slot: RawSpan,
        local_key: u32,
    ) -> io::Result<()> {
        let mut entry = entry(slot, local_key);
        let mut refused = null_mut();
        let mut request = ibv_recv_wr {
            wr_id: id,
            next: null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        // SAFETY: the queues are alive, the request is copied during the call, and the key bounds what is written.
        done("ibv_post_recv", unsafe {
            match queue_pair {
                Some(handle) => ibv_post_recv(self.queue_pairs[handle], &mut request, &mut refused),
                None => ibv_post_srq_recv(self.shared_receives, &mut request, &mut refused),
            }
        })
    }

    fn post_send(&mut self, queue_pair: usize, work: &WorkRequest) -> io::Result<()> {
        let (mut entry, inline_flag) = match work.data {
            Data::Inline(bytes) => (entry(bytes, 0), ibv_send_flags::IBV_SEND_INLINE.0),
            Data::Registered { memory, local_key } => (entry(memory, local_key), 0),
        };
        // SAFETY: zeros are valid for this plain struct.
        let mut request: ibv_send_wr = unsafe { zeroed() };
        request.wr_id = work.id;
        // To some adapters an entry of no bytes means 2 GiB.
        request.num_sge = (entry.length > 0).into();
        request.sg_list = &mut entry;
        request.send_flags =
            inline_flag | (u32::from(work.is_signalled) * ibv_send_flags::IBV_SEND_SIGNALED.0);
        request.opcode = ibv_wr_opcode::IBV_WR_SEND;
        match work.action {
            Action::Send => {}
            Action::SendDatagram {
                address_handle,
                remote_number,
                qkey,
            } => {
                request.wr.ud = ud_t {
                    ah: self.address_handles[address_handle],
                    remote_qpn: remote_number,
                    remote_qkey: qkey,
                };
            }
            Action::Write {
                address,
                remote_key,
            }
            | Action::Read {
                address,
                remote_key,
            } => {
                let is_read = matches!(work.action, Action::Read { .. });
                request.opcode = if is_read {
                    ibv_wr_opcode::IBV_WR_RDMA_READ
                } else {
                    ibv_wr_opcode::IBV_WR_RDMA_WRITE
                };
                request.wr.rdma = rdma_t {
                    remote_addr: address,
                    rkey: remote_key,
                };
            }
        }
        // SAFETY: the queue pair is alive, the request and inline data are copied during the call, and other data is
        // used only through its registration.
        done("ibv_post_send", unsafe {
            ibv_post_send(self.queue_pairs[queue_pair], &mut request, &mut null_mut())
        })
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> io::Result<()> {
        let mut found = MaybeUninit::<[ibv_wc; COMPLETIONS_PER_POLL]>::uninit();
        let found = found.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue is alive, and there is room for that many.
        let count = unsafe { ibv_poll_cq(self.completions, COMPLETIONS_PER_POLL as c_int, found) };
        done("ibv_poll_cq", count.min(0))?;
        // SAFETY: that many were written. Only fields that are valid for the status and the opcode are read, and the
        // library's text for a status is static.
        completions.extend((0..count as usize).map(|index| unsafe {
            let it = found.add(index);
            let outcome = match (*it).status {
                ibv_wc_status::IBV_WC_SUCCESS if (*it).opcode == ibv_wc_opcode::IBV_WC_RECV => {
                    Ok((*it).byte_len as usize)
                }
                ibv_wc_status::IBV_WC_SUCCESS => Ok(0),
                status => Err(CStr::from_ptr(ibv_wc_status_str(status))
                    .to_str()
                    .unwrap_or("a request failed")),
            };
            Completion {
                id: (*it).wr_id,
                queue_number: (*it).qp_num,
                outcome,
            }
        }));
        Ok(())
    }

    fn arm(&mut self) -> io::Result<()> {
        // SAFETY: the channel and the queue are alive, and the channel has no other queue.
        unsafe {
            while ibv_get_cq_event(self.channel, &mut null_mut(), &mut null_mut()) == 0 {
                ibv_ack_cq_events(self.completions, 1);
            }
            done("ibv_req_notify_cq", ibv_req_notify_cq(self.completions, 0))
        }
    }

    fn check_events(&mut self) -> io::Result<()> {
        use ibv_event_type::*;
        loop {
            let mut event = MaybeUninit::<ibv_async_event>::zeroed();
            let event = event.as_mut_ptr();
            // SAFETY: the context is alive. The type is read as an integer, since newer libraries add values.
            let (kind, port) = unsafe {
                if ibv_get_async_event(self.context, event) != 0 {
                    return Ok(());
                }
                let fields = (
                    (&raw const (*event).event_type)
                        .cast::<libc::c_uint>()
                        .read(),
                    (*event).element.port_num,
                );
                ibv_ack_async_event(event);
                fields
            };
            let is = |wanted: ibv_event_type| kind == wanted as libc::c_uint;
            if is(IBV_EVENT_PORT_ERR) && port == self.port.into() {
                return Err(io::Error::other(
                    "the port went down\n  Check its cable, switch port and driver.",
                ));
            }
            if (is(IBV_EVENT_LID_CHANGE) || is(IBV_EVENT_GID_CHANGE) || is(IBV_EVENT_PKEY_CHANGE))
                && self
                    .watched
                    .is_some_and(|(indices, address)| self.port_address(indices) != Some(address))
            {
                let advice =
                    "Start the job again when the subnet manager or the interface has settled.";
                return Err(io::Error::other(format!(
                    "the port's LID, GID or P_Key has changed\n  {advice}"
                )));
            }
            // A queue pair's failure shows in the completions of the next send from either end, which say whose it was.
            if is(IBV_EVENT_DEVICE_FATAL) || is(IBV_EVENT_CQ_ERR) || is(IBV_EVENT_SRQ_ERR) {
                return Err(io::Error::other(format!(
                    "the adapter failed (event {kind})\n  See this node's kernel log."
                )));
            }
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        // SAFETY: `open` made both before it called this.
        unsafe { vec![(*self.channel).fd, (*self.context).async_fd] }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        /// Destroys an object, if it was made.
        unsafe fn destroy<T>(object: *mut T, verb: unsafe extern "C" fn(*mut T) -> c_int) {
            if !object.is_null() {
                // SAFETY: the caller's.
                unsafe { verb(object) };
            }
        }
        // SAFETY: each is destroyed once, children before their parents, and every event has been acknowledged.
        unsafe {
            self.queue_pairs
                .drain()
                .for_each(|it| destroy(it, ibv_destroy_qp));
            self.address_handles
                .drain(..)
                .for_each(|it| destroy(it, ibv_destroy_ah));
            self.regions
                .drain()
                .for_each(|it| destroy(it, ibv_dereg_mr));
            destroy(self.shared_receives, ibv_destroy_srq);
            destroy(self.completions, ibv_destroy_cq);
            destroy(self.channel, ibv_destroy_comp_channel);
            destroy(self.domain, ibv_dealloc_pd);
            destroy(self.context, ibv_close_device);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    /// The bindings write these structs by hand.
    #[test]
    fn layouts_match_the_c_header() {
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
        let mut claim = |c: String, value: usize| {
            source += &format!("_Static_assert({c} == {value}, \"{c}\");\n")
        };
        macro_rules! check {
            ($($name:ident: $($field:ident)*;)*) => {$(
                claim(format!("sizeof(struct {})", stringify!($name)), size_of::<$name>());
                $(claim(format!("offsetof(struct {}, {})", stringify!($name), stringify!($field)), offset_of!($name, $field));)*
            )*};
        }
        check! {
            ibv_wc: wr_id status opcode byte_len qp_num;
            ibv_send_wr: wr_id next sg_list num_sge opcode send_flags wr;
            ibv_ah_attr: grh dlid sl is_global port_num;
            ibv_global_route: dgid sgid_index hop_limit traffic_class;
            ibv_async_event: element event_type;
            ibv_qp_attr: ah_attr pkey_index rnr_retry;
        }
        claim(
            "offsetof(struct ibv_send_wr, wr.ud.remote_qkey)".into(),
            offset_of!(ibv_send_wr, wr) + offset_of!(ud_t, remote_qkey),
        );
        claim(
            "offsetof(struct ibv_send_wr, wr.rdma.rkey)".into(),
            offset_of!(ibv_send_wr, wr) + offset_of!(rdma_t, rkey),
        );
        claim("IBV_QPF_GRH_REQUIRED".into(), GRH_REQUIRED.into());
        let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        std::fs::write(&file, source).unwrap();
        assert!(
            Command::new("cc")
                .arg("-fsyntax-only")
                .arg(file.path())
                .status()
                .unwrap()
                .success()
        );
    }
}
