//! Tries a port before a job counts on it. An active port may have no UD, no shared receive queue or no address.

use std::io::{self, ErrorKind};
use std::mem::zeroed;
use std::num::NonZeroUsize;
use std::ptr::null_mut;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rmpi_control::settings::{DeviceChoice, Overrides};
use rmpi_control::{system, text};
use serde::{Deserialize, Serialize};

use crate::address::{Address, choose_gid, choose_pkey};
use crate::context::{Context, made};
use crate::library::Library;
use crate::ports::{LOCKED_BYTES, Port, Protocol};
use crate::sys::*;

/// The highest lock limit that is put to the test. Where the test passes it pins that much, and a higher limit costs
/// little speed if it is taken at its word.
const MAX_TESTED_LOCK_LIMIT: usize = 64 << 20;

/// What a usable port can do.
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Probe {
    /// How other ports reach it.
    pub address: Address,
    /// The place of its GID in the port's table.
    pub gid_index: u8,
    /// The place of its P_Key.
    pub pkey_index: u16,
    /// Without one, only UD is used.
    pub has_shared_receive_queue: bool,
    /// The longest RDMA transfer.
    pub max_message_bytes: usize,
    /// How much this process may lock, if the kernel holds it to a limit.
    pub lock_limit: Option<usize>,
}

/// Why a port is of no use. The text names the port.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum Unusable {
    /// It cannot do what rmpi needs, so the node does without it.
    Unsupported(String),
    /// It should work, so the job stops unless another port serves. The text has the remedy.
    Broken(String),
}

impl Unusable {
    /// For a failure of `port`. Only InfiniBand and RoCE are expected to work.
    pub fn failure(port: &Port, problem: String) -> Self {
        if port.protocol == Protocol::Infiniband {
            return Self::Broken(problem);
        }
        let cause = problem.lines().next().unwrap_or_default();
        Self::Unsupported(format!("{} does not work ({cause})", port.fabric()))
    }

    /// The text of an [`Self::Unsupported`].
    pub fn reason(&self) -> Option<&String> {
        match self {
            Self::Unsupported(reason) => Some(reason),
            Self::Broken(_) => None,
        }
    }

    /// The text of a [`Self::Broken`].
    pub fn problem(&self) -> Option<&String> {
        match self {
            Self::Broken(problem) => Some(problem),
            Self::Unsupported(_) => None,
        }
    }
}

/// The active ports that `device` allows.
pub fn candidates<'a>(ports: &'a [Port], device: Option<&DeviceChoice>) -> Vec<&'a Port> {
    ports
        .iter()
        .filter(|port| port.is_active() && port.is_allowed(device))
        .collect()
}

/// Opens `port`, and finds out what it can do. `library` is called only if sysfs leaves hope.
pub fn probe(
    library: fn() -> Result<Library, String>,
    port: &Port,
    overrides: Overrides,
) -> Result<(Context, Probe), Unusable> {
    if port.protocol == Protocol::Iwarp {
        return Err(Unusable::Unsupported(format!(
            "{port} is iWARP, which has no UD queue pairs"
        )));
    }
    let gids = port.gids();
    if gids.is_empty() {
        return Err(Unusable::Unsupported(format!(
            "{port} has no GID (RoCE is off, or its interface has no address)"
        )));
    }
    let failure = |problem| Unusable::failure(port, problem);
    let broken = |error: io::Error| failure(format!("{port}: {error}"));
    let context = Context::open(library().map_err(failure)?, port).map_err(|error| {
        failure(format!(
            "{port}: {error}\n  Install its provider (ibverbs-providers), load ib_uverbs and allow access to \
             /dev/infiniband, or pass --transport shm,tcp."
        ))
    })?;
    let lock_limit = system::memory_lock_limit().filter(|&limit| !is_waived(&context, limit));
    if lock_limit.is_some_and(|limit| limit < LOCKED_BYTES) {
        let refusal = ErrorKind::OutOfMemory.into();
        return Err(broken(lock_failure(LOCKED_BYTES, lock_limit, refusal)));
    }
    if !is_supported(try_ud(&context)).map_err(broken)? {
        return Err(Unusable::Unsupported(format!(
            "{port} has no UD queue pairs"
        )));
    }
    let gid = choose_gid(port, &gids, overrides.gid_index).map_err(failure)?;
    let (pkey_index, pkey) = choose_pkey(port, port.pkeys(), overrides.pkey).map_err(failure)?;
    let attributes = context.port_attributes().map_err(broken)?;
    let device = context.device_attributes().map_err(broken)?;
    let mtu = 128 << attributes.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096);
    let max_reads = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom);
    let probe = Probe {
        address: Address {
            is_infiniband: port.is_infiniband,
            needs_global_route: !port.is_infiniband
                || u32::from(attributes.flags) & IBV_QPF_GRH_REQUIRED != 0,
            lid: port.lid,
            gid: gid.address.octets(),
            is_roce_v2: gid.is_v2,
            pkey,
            mtu: overrides.mtu.unwrap_or(mtu).min(mtu) as u16,
            max_reads: max_reads.clamp(0, u8::MAX.into()) as u8,
            queue_number: 0,
        },
        gid_index: gid.index,
        pkey_index,
        has_shared_receive_queue: port.protocol != Protocol::Efa
            && is_supported(try_shared_receive_queue(&context)).map_err(broken)?,
        max_message_bytes: attributes.max_msg_sz as usize,
        lock_limit,
    };
    Ok((context, probe))
}

/// Whether more than `limit` can be registered. The kernel waives the limit for a process with `CAP_IPC_LOCK`, as in a
/// Kubernetes pod, but not if it has that only in a user namespace. A refusal comes before any page is pinned.
fn is_waived(context: &Context, limit: usize) -> bool {
    if limit > MAX_TESTED_LOCK_LIMIT {
        return false;
    }
    let library = context.library();
    let bytes = NonZeroUsize::MIN.saturating_add(limit);
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the domain is alive. The mapping is new, is used for nothing else, and outlives its registration.
    unsafe {
        let Ok(memory) = mmap_anonymous(None, bytes, access, MapFlags::MAP_PRIVATE) else {
            return false;
        };
        let region = (library.ibv_reg_mr)(context.domain(), memory.as_ptr(), bytes.get(), 0);
        if !region.is_null() {
            (library.ibv_dereg_mr)(region);
        }
        let _ = munmap(memory, bytes.get());
        !region.is_null()
    }
}

/// Drivers say that they lack a feature in two ways. Any other error is a fault.
fn is_supported(trial: io::Result<()>) -> io::Result<bool> {
    match trial {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::Unsupported | ErrorKind::InvalidInput
            ) =>
        {
            Ok(false)
        }
        trial => trial.map(|()| true),
    }
}

fn try_ud(context: &Context) -> io::Result<()> {
    let library = context.library();
    // SAFETY: the context is open, zeros are valid attributes, and the queue pair is destroyed before its queue.
    unsafe {
        let queue = (library.ibv_create_cq)(context.raw(), 2, null_mut(), null_mut(), 0);
        let queue = made("ibv_create_cq", queue)?;
        let mut attributes = ibv_qp_init_attr {
            send_cq: queue,
            recv_cq: queue,
            cap: ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_UD,
            sq_sig_all: context.signals_all_sends().into(),
            ..zeroed()
        };
        let pair = (library.ibv_create_qp)(context.domain(), &mut attributes);
        let trial = made("ibv_create_qp", pair).map(|pair| _ = (library.ibv_destroy_qp)(pair));
        (library.ibv_destroy_cq)(queue);
        trial
    }
}

fn try_shared_receive_queue(context: &Context) -> io::Result<()> {
    let library = context.library();
    // SAFETY: the domain is alive, and zeros are valid attributes.
    unsafe {
        let mut attributes: ibv_srq_init_attr = zeroed();
        attributes.attr.max_wr = 1;
        attributes.attr.max_sge = 1;
        let queue = (library.ibv_create_srq)(context.domain(), &mut attributes);
        made("ibv_create_srq", queue).map(|queue| _ = (library.ibv_destroy_srq)(queue))
    }
}

/// Says why a registration of `needed` bytes in all has failed, and what to do.
pub fn lock_failure(needed: usize, limit: Option<usize>, error: io::Error) -> io::Error {
    let is_refusal = matches!(
        error.kind(),
        ErrorKind::OutOfMemory | ErrorKind::PermissionDenied
    );
    let Some(limit) = limit.filter(|_| is_refusal) else {
        return error;
    };
    io::Error::other(format!(
        "cannot lock {}: the limit is {}\n  Raise `ulimit -l` for ssh sessions and batch jobs on this node \
         (/etc/security/limits.conf), or pass --transport shm,tcp.",
        text::bytes(needed as u64),
        text::bytes(limit as u64),
    ))
}
