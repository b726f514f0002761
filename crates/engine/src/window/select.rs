//! Chooses the path of an access. Nothing else does.

use rmpi_transport::{MIN_EAGER_BYTES, NoKey};

use super::access::Action;
use super::link::Link;
use crate::layout::Stripe;
use crate::tuning::{KERNEL_COPY_BYTES, LONE_PUTS, SHORT_PUT_BYTES};

/// All but the first three are frames, each for its own reason.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Path {
    Mapped,
    Kernel,
    Adapter,
    Atomic,
    Strided,
    Short,
    Dynamic,
    Unsupported,
    Unregistered,
    Unconnected,
    Forbidden,
}

impl Path {
    /// What `--report` calls each.
    pub const NAMES: [&str; 11] = [
        "loads and stores",
        "kernel copy",
        "RDMA",
        "frames: atomic, so made by its owner's processor",
        "frames: strided, so packed",
        "frames: short, so batched",
        "frames: the window is dynamic",
        "frames: the transport has no RDMA writes",
        "frames: the window is not registered; raise `ulimit -l`",
        "frames: no RC connection to the target",
        "frames: the kernel does not copy between the ranks",
    ];
}

/// The path of the next `stripe` of an access to memory that is not mapped. The transport `has_refused` a short piece of it,
/// or has not.
#[inline]
pub fn path(
    link: &Link,
    key: Result<(), NoKey>,
    is_dynamic: bool,
    action: &Action,
    stripe: Stripe,
    has_refused: bool,
) -> Path {
    let (own, is_put) = match *action {
        Action::Put(data) => (data, true),
        Action::Get(buffer) => (buffer.readable(), false),
        Action::Update { .. } => return Path::Atomic,
    };
    let has_short_blocks = stripe.block_bytes < MIN_EAGER_BYTES && stripe.block_bytes < own.len();
    // Frames are faster for these only while the target answers at once.
    let is_short = match link.is_near {
        _ if link.busy_for > 0 => false,
        true => own.len() < KERNEL_COPY_BYTES,
        false => is_put && own.len() <= SHORT_PUT_BYTES && link.burst >= LONE_PUTS,
    };
    match key {
        _ if is_dynamic => Path::Dynamic,
        Err(NoKey::Unsupported) => Path::Unsupported,
        Err(NoKey::Unregistered) => Path::Unregistered,
        Ok(()) if own.contiguous().is_none() || has_short_blocks => Path::Strided,
        Ok(()) if is_short => Path::Short,
        Ok(()) => match (link.is_near, has_refused) {
            (true, false) => Path::Kernel,
            (true, true) => Path::Forbidden,
            (false, false) => Path::Adapter,
            (false, true) => Path::Unconnected,
        },
    }
}
