//! The target's end: it serves the records that come in frames, at once and in order, in any call or on the progress thread.

use std::ops::Range;

use rmpi_transport::{Header, Key, RawSpanMut, Span};

use super::link::{Extent, Hold, Link, Question};
use super::record::{HEAD_BYTES, Record, Stream};
use super::regions::Regions;
use super::state::{Window, Windows};
use crate::error::{Error, ErrorKind};
use crate::layout::{Layout, RecvBuffer, Stripe};
use crate::packet::{Violation, require};

impl Windows {
    /// Takes a frame for which [`is_for_window`](super::is_for_window) holds.
    #[inline(never)]
    pub fn on_frame(&mut self, peer: usize, header: &Header, payload: Span) {
        self.traffic += 1;
        self.news += 1;
        if let Err(Violation(rule)) = self.take(peer, Stream::of(header), payload) {
            let message = format!("rank {peer} has broken the rule that {rule}, for a window");
            self.fatal
                .get_or_insert(Error::new(ErrorKind::Transport, message));
        }
    }

    fn take(&mut self, peer: usize, stream: Stream, mut bytes: Span) -> Result<(), Violation> {
        // The end of a lock may still come after the window has gone.
        let Some(&id) = self.by_context.get(&stream.context) else {
            return Ok(());
        };
        let (window, rank) = (&mut self.all[id], stream.rank);
        require(
            window.comm.members().get(rank) == Some(&(peer as u32)),
            "a frame names its sender",
        )?;
        let kernels = window.kernels;
        let link = window.link(rank);
        if stream.is_reply {
            return self.on_replies(id, rank, bytes);
        }
        // The length of the record that some bytes start with, as far as they tell.
        let length = |bytes: Span| match bytes.len() {
            ..HEAD_BYTES => Ok(HEAD_BYTES),
            _ => Record::decode(bytes, kernels).map(|it| HEAD_BYTES + it.data_bytes()),
        };
        let mut partial = std::mem::take(&mut link.partial);
        while !partial.is_empty() && !bytes.is_empty() {
            let piece = bytes.first(length(partial[..].into())? - partial.len());
            piece.append_to(&mut partial);
            bytes = bytes.part(piece.len()..bytes.len());
            if self.serve_whole(id, rank, partial[..].into())? > 0 {
                partial.clear();
            }
        }
        let served = self.serve_whole(id, rank, bytes)?;
        bytes.part(served..bytes.len()).append_to(&mut partial);
        if partial.capacity() > 0 {
            self.all[id].link(rank).partial = partial;
        }
        Ok(())
    }

    /// Serves the whole records that `bytes` start with, and gives their length.
    fn serve_whole(&mut self, id: usize, rank: usize, bytes: Span) -> Result<usize, Violation> {
        let mut start = 0;
        while bytes.len() - start >= HEAD_BYTES {
            let record = Record::decode(bytes.part(start..bytes.len()), self.all[id].kernels)?;
            let data = start + HEAD_BYTES..start + HEAD_BYTES + record.data_bytes();
            if data.end > bytes.len() {
                break;
            }
            start = data.end;
            self.served_records += 1;
            self.serve(id, rank, record, bytes.part(data))?;
        }
        Ok(start)
    }

    #[inline(always)]
    fn serve(
        &mut self,
        id: usize,
        rank: usize,
        record: Record,
        data: Span,
    ) -> Result<(), Violation> {
        let memory = self.all[id].memory;
        match record {
            Record::Put(stripe) => {
                if self.admit(id, rank, stripe, false)? {
                    // SAFETY: the stripe lies within the window, and the span ends with this call.
                    unsafe { with_blocks(&self.all[id], stripe, |blocks| blocks.unpack(0, data)) };
                }
            }
            Record::Get(stripe) => {
                if self.admit(id, rank, stripe, true)? {
                    let mut replies = std::mem::take(&mut self.outgoing(id, rank).replies);
                    // SAFETY: as above.
                    replies.add(stripe.bytes(), |room| unsafe {
                        with_blocks(&self.all[id], stripe, |blocks| {
                            blocks.readable().pack(0, room)
                        });
                    });
                    self.outgoing(id, rank).replies = replies;
                }
            }
            Record::Update {
                stripe,
                update,
                fetches,
            } => {
                require(
                    stripe
                        .block_bytes
                        .is_multiple_of(update.element_bytes(stripe.block_bytes)),
                    "an update has whole elements",
                )?;
                // SAFETY: it runs only if the stripe lies within the window. The room of a reply outlasts it.
                let update = |result: RawSpanMut| unsafe {
                    memory.update(stripe, &update, data, result.into())
                };
                match (self.admit(id, rank, stripe, fetches)?, fetches) {
                    (false, _) => {}
                    (true, false) => update(RawSpanMut::EMPTY),
                    (true, true) => self.outgoing(id, rank).replies.add(stripe.bytes(), update),
                }
            }
            Record::Flush => self
                .outgoing(id, rank)
                .replies
                .add(1, |room| room.write(0, 0u8)),
            other => self.serve_rare(id, rank, other, data)?,
        }
        Ok(())
    }

    /// Says whether `stripe` lies within the window. If not, it tells the origin, which still gets any reply that it awaits.
    #[inline(always)]
    fn admit(
        &mut self,
        id: usize,
        rank: usize,
        stripe: Stripe,
        has_reply: bool,
    ) -> Result<bool, Violation> {
        let to_last = stripe.stride.saturating_mul(stripe.count as isize - 1);
        let end = stripe
            .offset
            .saturating_add(to_last.max(0))
            .saturating_add(stripe.block_bytes as isize);
        let bounds = stripe.offset.saturating_add(to_last.min(0))..end;
        require(
            bounds.start >= 0 && bounds.end < isize::MAX,
            "an access lies within memory",
        )?;
        let regions = &self.all[id].regions;
        let is_inside = |bytes: Range<isize>| regions.first_gap(bytes).is_none();
        if is_inside(bounds.clone())
            || stripe
                .offsets()
                .all(|it| is_inside(it..it + stripe.block_bytes as isize))
        {
            return Ok(true);
        }
        self.tell(id, rank, &Record::Refused(bounds));
        if has_reply {
            let zeros = vec![0; stripe.bytes()];
            self.outgoing(id, rank)
                .replies
                .add(zeros.len(), |room| room.copy_from(zeros[..].into()));
        }
        Ok(false)
    }

    #[inline(never)]
    fn serve_rare(
        &mut self,
        id: usize,
        rank: usize,
        record: Record,
        data: Span,
    ) -> Result<(), Violation> {
        let window = &mut self.all[id];
        match record {
            Record::Lock(kind) => self.on_lock(id, rank, kind)?,
            Record::Unlock => self.on_unlock(id, rank)?,
            Record::Granted => {
                let hold = &mut window.link(rank).hold;
                let Hold::Asked(kind) = *hold else {
                    return Err(Violation("a lock is granted only when it was asked for"));
                };
                *hold = Hold::Held(kind);
            }
            Record::Describe(offset) => {
                let bytes = window.regions.containing(offset).unwrap_or(offset..offset);
                let is_near = window.link(rank).is_near;
                let (unit, key) = (window.unit, window.keys[usize::from(!is_near)]);
                let record = Record::Region {
                    bytes,
                    unit,
                    key: key.map(drop),
                };
                let fill =
                    |room: RawSpanMut| key.into_iter().for_each(|(_, key)| room.write(0, key));
                self.outgoing(id, rank).requests.add_record(&record, fill);
            }
            Record::Region { bytes, unit, key } => {
                let Link {
                    extent, question, ..
                } = window.link(rank);
                let key = key.map(|()| data.read::<Key>(0));
                let regions = &mut extent
                    .get_or_insert(Extent {
                        unit,
                        key,
                        regions: Regions::default(),
                    })
                    .regions;
                *question = if bytes.is_empty() {
                    Question::Denied(bytes.start)
                } else {
                    Question::None
                };
                if !bytes.is_empty() {
                    regions.insert(bytes);
                }
            }
            Record::Refused(bytes) => {
                if let Some(extent) = &mut window.link(rank).extent {
                    extent.regions = Regions::default();
                }
                window.refused.get_or_insert((bytes, rank));
            }
            Record::Leave => {
                require(
                    window.memory.is_counter && window.users > 0,
                    "each rank leaves a counter once",
                )?;
                window.users -= 1;
                // The next round of sending removes the window, if that was its last user.
                self.outgoing(id, rank);
            }
            Record::Put(_) | Record::Get(_) | Record::Update { .. } | Record::Flush => {}
        }
        Ok(())
    }
}

/// Shows `visit` the blocks of `stripe` in this rank's memory.
///
/// # Safety
/// They must lie within the window.
#[inline(always)]
unsafe fn with_blocks(window: &Window, stripe: Stripe, visit: impl FnOnce(RecvBuffer)) {
    if stripe.count == 1 {
        // SAFETY: the caller's.
        return visit(unsafe { window.memory.span(stripe.offset, stripe.block_bytes) }.into());
    }
    let block = Layout::block(stripe.block_bytes)
        .unwrap_or_default()
        .with_extent(stripe.stride);
    // SAFETY: the caller's, and the layout outlasts the visit.
    let blocks = unsafe { window.memory.elements(stripe.offset, &block, stripe.count) };
    visit(blocks.expect("a record is short"));
}
