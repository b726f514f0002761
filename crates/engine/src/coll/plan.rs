//! The steps that collectives consist of, and the schedule that holds those of a non-blocking one.

use std::num::NonZeroU64;
use std::sync::Arc;

use rmpi_transport::{RawSpan, RawSpanMut};

use super::workspace::Workspace;
use crate::comm::Communicator;
use crate::envelope::Envelope;
use crate::float_mode::FloatMode;
use crate::p2p::Combination;
use crate::reduction::Reducer;
use crate::request::Request;

/// Peers here are world ranks.
#[derive(Clone, Copy)]
pub enum Step {
    Send {
        peer: usize,
        data: RawSpan,
        multicast: Option<NonZeroU64>,
    },
    Receive {
        peer: usize,
        buffer: RawSpanMut,
        combination: Option<Combination>,
    },
    /// Ends every send and receive so far. The driver takes this one itself.
    Wait,
    Copy {
        target: RawSpanMut,
        source: RawSpan,
    },
    Transpose {
        target: RawSpanMut,
        source: RawSpan,
        rows: usize,
        cell_bytes: usize,
    },
    Combine {
        out: RawSpanMut,
        left: RawSpan,
        right: RawSpan,
    },
}

pub struct Schedule {
    pub(super) steps: std::vec::IntoIter<Step>,
    pub(super) workspace: Box<Workspace>,
    pub(super) envelope: Envelope,
    pub(super) reducer: Option<Reducer>,
    /// That of the thread that has started it.
    pub(super) float_mode: FloatMode,
    /// See [`Core::notify_when_done`](crate::core::Core::notify_when_done).
    pub watcher: Option<usize>,
    /// Keeps its context alive.
    pub(super) _comm: Arc<Communicator>,
}

impl Schedule {
    pub fn is_done(&self) -> bool {
        self.steps.len() == 0
    }

    pub fn pending(&self) -> &[Request] {
        &self.workspace.pending
    }
}
