//! The sender's side of a message.

use std::ops::Range;

use rmpi_transport::tuning::ALWAYS_EAGER_BYTES;
use rmpi_transport::{Bulk, Fabric, Fault, Header, Window};

use super::{Backlog, Messages};
use crate::RawSpan;
use crate::envelope::{Envelope, Offer, Source, header, kind};

/// What a send is asked to do.
pub struct Outgoing {
    pub call: &'static str,
    pub peer: usize,
    pub envelope: Envelope,
    pub data: RawSpan,
    pub is_sync: bool,
    pub meanwhile: Meanwhile,
}

/// What a rank does while its send is under way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meanwhile {
    /// It returns to the program.
    Computes,
    Waits,
    /// It stays in its call, and receives. So its receiver is likely to be sending too.
    Exchanges,
}

impl Meanwhile {
    /// The most for one frame. Short pieces let a receiver start early, which one that is sending cannot.
    #[inline]
    pub fn piece_bytes(self, fabric: &Fabric, peer: usize, data: RawSpan) -> usize {
        if self == Self::Exchanges {
            data.len()
        } else {
            fabric.piece_bytes(peer, data)
        }
    }
}

/// A send that could not finish at once.
pub struct Send {
    pub call: &'static str,
    pub peer: usize,
    pub envelope: Envelope,
    data: RawSpan,
    /// How much goes unasked, once the first frame has said so.
    eager_bytes: Option<usize>,
    pushed: usize,
    is_sync: bool,
    meanwhile: Meanwhile,
    /// Bytes that the receiver has yet to clear. Absent until it has cleared some, or need not.
    uncleared: Option<usize>,
    /// The window in which a receiver on another node may read it all, until that has answered.
    shared: Option<Window>,
    /// Entries in the backlog, and puts, that still need the data.
    holds: usize,
}

impl Send {
    /// One whose opening is yet to go.
    fn new(
        &Outgoing {
            call,
            peer,
            envelope,
            data,
            is_sync,
            meanwhile,
        }: &Outgoing,
    ) -> Self {
        Self {
            call,
            peer,
            envelope,
            data,
            eager_bytes: None,
            pushed: 0,
            is_sync,
            meanwhile,
            uncleared: None,
            shared: None,
            holds: 1,
        }
    }

    /// Forgets an offer that was withdrawn.
    pub(super) fn start_again(&mut self) {
        self.eager_bytes = None;
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.holds == 0 && self.uncleared == Some(0)
    }

    /// Whether only the receiver's say is missing.
    pub fn is_unmatched(&self) -> bool {
        self.uncleared.is_none()
    }
}

/// A part of a message that the receiver has cleared.
pub struct Chunk {
    send: usize,
    receive: usize,
    start: usize,
    unsent: Range<usize>,
    window: Option<Window>,
    /// Bytes that went into the window, and not as frames.
    placed: usize,
}

impl Messages {
    /// Whether a message to `peer` may go straight to the fabric.
    #[inline(always)]
    pub fn is_way_clear(&self, peer: usize) -> bool {
        let state = &self.peers[peer];
        !(self.are_sends_watched | state.throttles_us | state.is_backlogged)
    }

    /// Takes over a send of which `pushed` bytes have gone, if a frame has. Returns its id unless it has finished.
    pub fn queue_send(
        &mut self,
        fabric: &mut Fabric,
        outgoing: Outgoing,
        pushed: Option<usize>,
    ) -> Result<Option<usize>, Fault> {
        let (eager_bytes, uncleared) = pushed.map(|_| (outgoing.data.len(), 0)).unzip();
        let (pushed, is_sync) = (pushed.unwrap_or(0), outgoing.is_sync | self.sync_sends);
        let id = self.keep(Send {
            eager_bytes,
            pushed,
            is_sync,
            uncleared,
            ..Send::new(&outgoing)
        });
        if !self.peers[outgoing.peer].is_backlogged && self.push_opening(id, fabric)? {
            self.sends[id].holds -= 1;
        } else {
            self.backlog(outgoing.peer).openings.push_back(id);
        }
        if self.sends[id].is_done() {
            self.sends.remove(id);
            return Ok(None);
        }
        Ok(Some(id))
    }

    /// Takes over a send that has been offered or lent, with nothing to follow unasked.
    pub(super) fn keep_offered(&mut self, outgoing: &Outgoing, is_loan: bool) {
        let id = self.keep(Send {
            eager_bytes: Some(0),
            holds: is_loan.into(),
            ..Send::new(outgoing)
        });
        if is_loan {
            self.backlog(outgoing.peer).openings.push_back(id);
        }
    }

    fn keep(&mut self, send: Send) -> usize {
        if let Some(trace) = &mut self.trace {
            trace.sent(send.peer, send.data.len());
        }
        self.sends.insert(send)
    }

    /// Sends from one backlog until the fabric is full or a poll is due, and says whether it is empty now.
    pub(super) fn drain(
        &mut self,
        peer: usize,
        backlog: &mut Backlog,
        fabric: &mut Fabric,
    ) -> Result<bool, Fault> {
        backlog
            .finished_shares
            .drain(..)
            .for_each(|window| fabric.withdraw(peer, window));
        if !backlog.send_control(peer, fabric)? {
            return Ok(false);
        }
        while let Some(&id) = backlog.openings.front() {
            if self.is_on_loan(id, fabric) || !self.push_opening(id, fabric)? {
                return Ok(false);
            }
            self.sends[id].holds -= 1;
            backlog.openings.pop_front();
        }
        while let Some(chunk) = backlog.chunks.front_mut() {
            if !self.push_chunk(chunk, fabric)? {
                return Ok(false);
            }
            self.sends[chunk.send].holds -= 1;
            backlog.chunks.pop_front();
        }
        Ok(true)
    }

    fn push_opening(&mut self, id: usize, fabric: &mut Fabric) -> Result<bool, Fault> {
        let send = &mut self.sends[id];
        let (peer, data, piece) = (
            send.peer,
            send.data,
            send.meanwhile.piece_bytes(fabric, send.peer, send.data),
        );
        if send.eager_bytes.is_none() {
            // This is decided only now, so that a throttle also holds for what is in the backlog.
            let is_throttled = self.peers[peer].throttles_us;
            let eager_bytes = if is_throttled {
                0
            } else {
                fabric.eager_bytes(peer, data)
            };
            if send.is_sync || is_throttled || eager_bytes < data.len() {
                if send.shared.is_none() && eager_bytes == 0 && data.len() > ALWAYS_EAGER_BYTES {
                    send.shared = fabric.share(peer, data);
                }
                let source = send.shared.map(|window| Source {
                    address: window.address,
                    key: window.key,
                    can_help: 0,
                });
                let offer = Offer {
                    send: id as u32,
                    eager_bytes: eager_bytes as u32,
                    loan: 0,
                    source: source.unwrap_or_default(),
                };
                if !send_whole(
                    fabric,
                    peer,
                    &send.envelope.with_kind(kind::OFFER).0,
                    bytemuck::bytes_of(&offer),
                )? {
                    return Ok(false);
                }
            } else {
                // An earlier try may have been under a throttle.
                send.shared
                    .take()
                    .inspect(|window| fabric.withdraw(peer, window.id));
                let Some(taken) = fabric.try_send(peer, &send.envelope.0, data.first(piece))?
                else {
                    return Ok(false);
                };
                (send.pushed, send.uncleared) = (taken, Some(0));
            }
            send.eager_bytes = Some(eager_bytes);
        }
        let (more, end) = (header(kind::MORE, 0, [0; 3]), send.eager_bytes.unwrap_or(0));
        while send.pushed < end {
            let Some(taken) =
                fabric.try_send(peer, &more, data.part(send.pushed..end).first(piece))?
            else {
                return Ok(false);
            };
            send.pushed += taken;
        }
        Ok(true)
    }

    fn push_chunk(&mut self, chunk: &mut Chunk, fabric: &mut Fabric) -> Result<bool, Fault> {
        let is_alone = self.sends.len() == 1 && self.receives.is_empty();
        let send = &mut self.sends[chunk.send];
        // If the peer is sending too, its next piece frees room that is still in this core's cache.
        let polls_between_pieces =
            fabric.shares_memory(send.peer) && !(is_alone && send.meanwhile == Meanwhile::Waits);
        let mut window = chunk.window;
        while !chunk.unsent.is_empty() {
            let (offset, rest) = (chunk.unsent.start, send.data.part(chunk.unsent.clone()));
            if let Some(open) = window {
                match fabric.put(send.peer, rest, open, offset - chunk.start, chunk.send)? {
                    Bulk::Started(bytes) => {
                        (chunk.unsent.start, chunk.placed) = (offset + bytes, chunk.placed + bytes);
                        (send.holds, self.puts) = (send.holds + 1, self.puts + 1);
                    }
                    Bulk::Done => {
                        (chunk.unsent.start, chunk.placed) =
                            (chunk.unsent.end, chunk.placed + rest.len())
                    }
                    Bulk::Full => return Ok(false),
                    Bulk::Unavailable => window = None,
                }
                continue;
            }
            let piece = rest.first(send.meanwhile.piece_bytes(fabric, send.peer, send.data));
            let Some(taken) = fabric.try_send(
                send.peer,
                &header(kind::DATA, chunk.receive, [offset, 0, 0]),
                piece,
            )?
            else {
                return Ok(false);
            };
            chunk.unsent.start += taken;
            if polls_between_pieces && !chunk.unsent.is_empty() {
                return Ok(false);
            }
        }
        let placed = |window: Window| {
            header(
                kind::PLACED,
                chunk.receive,
                [window.id as usize, chunk.placed, 0],
            )
        };
        chunk.window.map_or(Ok(true), |window| {
            send_whole(fabric, send.peer, &placed(window), &[])
        })
    }

    pub(super) fn on_clear(
        &mut self,
        peer: usize,
        id: usize,
        receive: usize,
        range: Range<usize>,
        window: RawSpan,
    ) -> Option<()> {
        let send = self
            .on_answer(peer, id, range.len())
            .filter(|send| range.end <= send.data.len())?;
        if !range.is_empty() {
            send.holds += 1;
            let window = window.inspect(bytemuck::try_pod_read_unaligned).ok();
            self.backlog(peer).chunks.push_back(Chunk {
                send: id,
                receive,
                start: range.start,
                unsent: range,
                window,
                placed: 0,
            });
        }
        Some(())
    }

    /// Notes that the receiver has taken or cleared this many bytes. `None` means that it has broken the protocol.
    pub(super) fn on_answer(&mut self, peer: usize, id: usize, bytes: usize) -> Option<&mut Send> {
        if let Some(window) = self
            .sends
            .get_mut(id)
            .filter(|send| send.peer == peer)?
            .shared
            .take()
        {
            self.backlog(peer).finished_shares.push(window.id);
        }
        let send = &mut self.sends[id];
        send.uncleared = Some(
            send.uncleared
                .unwrap_or(send.data.len() - send.eager_bytes?)
                .checked_sub(bytes)?,
        );
        Some(send)
    }

    pub(super) fn on_put_done(&mut self, send: usize) {
        self.sends[send].holds -= 1;
        self.puts -= 1;
    }
}

impl Backlog {
    /// Whether one of the peer's sends waits for a frame that is still here. None waits for a grant or a throttle.
    pub(super) fn owes_an_answer(&self) -> bool {
        self.control
            .iter()
            .any(|(header, _)| matches!(header.detail as u8, kind::CLEAR | kind::TAKEN))
    }

    /// Sends the protocol's own frames, and says whether all have gone.
    pub(super) fn send_control(&mut self, peer: usize, fabric: &mut Fabric) -> Result<bool, Fault> {
        while let Some((header, window)) = self.control.front() {
            if !send_whole(
                fabric,
                peer,
                header,
                window.as_ref().map_or(&[], bytemuck::bytes_of),
            )? {
                return Ok(false);
            }
            self.control.pop_front();
        }
        Ok(true)
    }
}

/// Sends a frame whose payload is so short that no transport cuts it.
pub(super) fn send_whole(
    fabric: &mut Fabric,
    peer: usize,
    header: &Header,
    payload: &[u8],
) -> Result<bool, Fault> {
    RawSpan::during(payload, |payload| fabric.try_send(peer, header, payload))
        .map(|taken| taken.is_some())
}
