//! What rmpi uses of `<infiniband/verbs.h>`, so that a build needs neither the header nor the library.
//!
//! These layouts are part of the library's stable interface. A test in `rmpi-transport` holds every line of
//! [`verbs_declarations`](crate::verbs_declarations) against the header and against `rdma-sys`.

#![allow(
    non_camel_case_types,
    missing_docs,
    reason = "the names are the header's, and its manual pages describe them"
)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Passes every declaration to the macro `$with`.
///
/// - A field after `|` is never used, and only holds the place of others.
/// - `as` gives a field's name in `rdma-sys`, where that differs.
/// - A `prefix` is the start of a struct, and as much of it as the functions here read or write.
/// - An `optional` function is missing from older libraries.
#[macro_export]
macro_rules! verbs_declarations {
    ($with:ident) => {
        $with! {
            prefix ibv_context { device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, }
            prefix ibv_comp_channel { context: *mut ibv_context, fd: c_int, }
            prefix ibv_mr { context: *mut ibv_context | _owner: [u64; 3], handle: u32, lkey: u32, rkey: u32, }
            prefix ibv_qp { context: *mut ibv_context | _queues: [u64; 5], handle: u32, qp_num: u32, }
            whole ibv_context_ops {
                _compat_query_device: usize | _before_poll: [usize; 10],
                poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
                req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int | _before_srq: [usize; 7],
                post_srq_recv: Option<unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>
                    | _before_send: [usize; 4],
                post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
                post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int
                    | _rest: [usize; 5],
            }
            whole ibv_device_attr {
                fw_ver: [c_char; 64], node_guid: u64 | _sizes: [u32; 18],
                max_qp_rd_atom: c_int | _other_reads: [u32; 2],
                max_qp_init_rd_atom: c_int | _rest: [u32; 18],
            }
            prefix ibv_port_attr {
                state: c_uint, max_mtu: c_uint, active_mtu: c_uint, gid_tbl_len: c_int, port_cap_flags: u32,
                max_msg_sz: u32 | _counters: [u32; 2], pkey_tbl_len: u16, lid: u16 | _link: [u8; 11], flags: u8,
                port_cap_flags2: u16,
            }
            whole ibv_async_event { element: ibv_event_element, event_type: c_uint, }
            whole ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, }
            whole ibv_ah_attr {
                grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
            }
            whole ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32, }
            whole ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr, }
            whole ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, }
            whole ibv_qp_init_attr {
                qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
                qp_type: c_uint, sq_sig_all: c_int,
            }
            whole ibv_qp_attr {
                qp_state: c_uint, cur_qp_state: c_uint, path_mtu: c_uint, path_mig_state: c_uint, qkey: u32, rq_psn: u32,
                sq_psn: u32, dest_qp_num: u32, qp_access_flags: c_uint, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
                alt_ah_attr: ibv_ah_attr, pkey_index: u16 | _draining: [u8; 4], max_rd_atomic: u8, max_dest_rd_atomic: u8,
                min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8 | _alternate: [u8; 2],
                rate_limit: u32,
            }
            whole ibv_sge { addr: u64, length: u32, lkey: u32, }
            whole ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int, }
            whole ibv_send_wr {
                wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: c_uint,
                send_flags: c_uint, imm_data as imm_data_invalidated_rkey_union: u32, wr: ibv_send_target | _rest: [u64; 7],
            }
            whole ibv_wc {
                wr_id: u64, status: c_uint, opcode: c_uint, vendor_err: u32, byte_len: u32,
                imm_data as imm_data_invalidated_rkey_union: u32, qp_num: u32, src_qp: u32,
                wc_flags: c_uint | _rest: [u32; 2],
            }
            ;
            IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4, IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
            IBV_FORK_DISABLED = 0, IBV_FORK_UNNEEDED = 2,
            IBV_MTU_256 = 1, IBV_MTU_4096 = 5, IBV_PORT_ACTIVE = 4, IBV_QPF_GRH_REQUIRED = 1,
            IBV_EVENT_CQ_ERR = 0, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_SRQ_ERR = 14,
            IBV_QPT_RC = 2, IBV_QPT_UD = 4, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3,
            IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
            IBV_QP_QKEY = 1 << 6, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9,
            IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
            IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
            IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20,
            IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8, IBV_WR_SEND = 2, IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4,
            IBV_WR_RDMA_WRITE = 0,
            IBV_WC_SUCCESS = 0, IBV_WC_LOC_LEN_ERR = 1, IBV_WC_LOC_PROT_ERR = 4, IBV_WC_WR_FLUSH_ERR = 5,
            IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_RETRY_EXC_ERR = 12, IBV_WC_RECV = 128, IBV_WC_WITH_IMM = 2,
            ;
            ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
            ibv_free_device_list(list: *mut *mut ibv_device) -> ();
            ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
            ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
            ibv_close_device(context: *mut ibv_context) -> c_int;
            ibv_fork_init() -> c_int;
            ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int;
            ibv_query_port(context: *mut ibv_context, port: u8, attributes: *mut ibv_port_attr) -> c_int;
            ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid) -> c_int;
            ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, pkey: *mut u16) -> c_int;
            ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
            ibv_ack_async_event(event: *mut ibv_async_event) -> ();
            ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
            ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
            ibv_reg_mr(domain: *mut ibv_pd, start: *mut c_void, length: usize, access: c_int) -> *mut ibv_mr;
            ibv_dereg_mr(region: *mut ibv_mr) -> c_int;
            ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
            ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
            ibv_create_cq(
                context: *mut ibv_context, entries: c_int, own: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int
            ) -> *mut ibv_cq;
            ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
            ibv_get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, own: *mut *mut c_void) -> c_int;
            ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint) -> ();
            ibv_create_srq(domain: *mut ibv_pd, attributes: *mut ibv_srq_init_attr) -> *mut ibv_srq;
            ibv_destroy_srq(queue: *mut ibv_srq) -> c_int;
            ibv_create_qp(domain: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp;
            ibv_modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
            ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
            ibv_create_ah(domain: *mut ibv_pd, attributes: *mut ibv_ah_attr) -> *mut ibv_ah;
            ibv_destroy_ah(handle: *mut ibv_ah) -> c_int;
            ;
            optional ibv_reg_mr_iova2(
                domain: *mut ibv_pd, start: *mut c_void, length: usize, iova: u64, access: c_uint
            ) -> *mut ibv_mr;
            optional ibv_is_fork_initialized() -> c_uint;
        }
    };
}

macro_rules! declare {
    (
        $($extent:ident $name:ident {
            $($field:ident $(as $alias:ident)?: $type:ty $(| $unused:ident: $unused_type:ty)?,)*
        })*;
        $($constant:ident = $value:expr,)*;
        $($function:ident($($argument:ident: $argument_type:ty),*) -> $result:ty;)*;
        $(optional $newer:ident($($newer_argument:ident: $newer_type:ty),*) -> $newer_result:ty;)*
    ) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type, $(pub $unused: $unused_type,)?)*
            }
        )*
        $(pub const $constant: c_uint = $value;)*

        /// The library's functions. The calls of the fast path are in [`ibv_context_ops`] instead.
        #[derive(Clone, Copy)]
        pub struct Functions {
            $(pub $function: unsafe extern "C" fn($($argument_type),*) -> $result,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_type),*) -> $newer_result>,)*
        }

        impl Functions {
            /// Gets each function from `address_of`, or gives the name of one that is missing.
            ///
            /// # Safety
            /// An address must be null, or that of the libibverbs function of that name.
            #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
            pub(crate) unsafe fn find(address_of: impl Fn(&str) -> *mut c_void) -> Result<Self, &'static str> {
                // SAFETY: the caller's. A null pointer becomes `None`.
                unsafe {
                    Ok(Self {
                        $($function: std::mem::transmute::<_, Option<_>>(address_of(stringify!($function)))
                            .ok_or(stringify!($function))?,)*
                        $($newer: std::mem::transmute(address_of(stringify!($newer))),)*
                    })
                }
            }
        }
    };
}

crate::verbs_declarations!(declare);

// rmpi never looks inside these.
pub type ibv_device = c_void;
pub type ibv_pd = c_void;
pub type ibv_cq = c_void;
pub type ibv_srq = c_void;
pub type ibv_ah = c_void;
pub type ibv_event_element = u64;

#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

/// The header's union `wr`, which has no name of its own there.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ibv_send_target {
    pub rdma: ibv_send_rdma,
    pub ud: ibv_send_ud,
    _atomic: [u64; 4],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ibv_send_rdma {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ibv_send_ud {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}
