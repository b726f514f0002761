//! The steps that collectives consist of, and the schedule that holds those of a non-blocking one.

use std::sync::Arc;

use rmpi_transport::{RawSpan, RawSpanMut};

use super::areas::Goal;
use super::workspace::Workspace;
use crate::comm::Communicator;
use crate::envelope::Envelope;
use crate::float_mode::FloatMode;
use crate::layout::{RecvBuffer, SendBuffer};
use crate::p2p::Combination;
use crate::reduction::Reducer;
use crate::request::Request;

/// Peers here are world ranks.
#[derive(Clone, Copy)]
pub enum Step {
    Send {
        peer: usize,
        data: SendBuffer,
    },
    Receive {
        peer: usize,
        buffer: RecvBuffer,
        combination: Option<Combination>,
    },
    /// Ends every send and receive so far. The driver takes this one itself.
    Wait,
    Copy {
        target: RecvBuffer,
        source: SendBuffer,
        /// What decides whether it goes past the caches.
        whole_bytes: usize,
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
    Arrive(Arrival),
    /// The driver takes this one only once the areas of this id have reached the goal.
    Pass(usize, Goal),
}

/// A rank's coming to a meeting.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// The id of the areas.
    pub set: usize,
    pub meeting: u64,
    pub contribution: Contribution,
}

/// What a rank has put in its buffer for a meeting.
#[derive(Clone, Copy, PartialEq)]
pub enum Contribution {
    /// Nothing, or data that the others read after the end.
    Plain,
    /// Data that they read as soon as they see its note.
    Announcement,
    /// An operand that the meeting combines.
    Operand { bytes: usize },
    /// Data that all ranks must cut alike.
    Slices { element_bytes: usize },
}

impl Step {
    /// Whether it may run the call's operation.
    pub fn combines(&self) -> bool {
        matches!(
            self,
            Self::Combine { .. }
                | Self::Arrive(Arrival {
                    contribution: Contribution::Operand { .. },
                    ..
                })
        )
    }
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
    /// The id of the areas in whose queue it is.
    pub areas: Option<usize>,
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
