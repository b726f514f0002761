//! The origin's end of an access. Nothing here blocks: a function that cannot finish says what it needs, and is called again.

use std::ops::Range;

use rmpi_transport::{
    Event, Fault, MIN_EAGER_BYTES, RawSpanMut, Router, Span, Start, Target, Transport,
};

use super::access::{Access, Action, Need, Shape, Update};
use super::link::{Hold, Link, Question};
use super::memory::Memory;
use super::record::{HEAD_BYTES, Record};
use super::select::{self, Path};
use super::state::{Pending, Transfer, Windows};
use crate::layout::{RecvBuffer, Stripe, Stripes};
use crate::packet::{Violation, require};
use crate::tuning::{
    AWAITED_REPLY_BYTES, SHORT_PUT_BYTES, WINDOW_TRANSFER_BYTES, WINDOW_TRANSFERS,
};

/// The tokens of the transports' reads and writes for windows start here.
const FIRST_TOKEN: usize = 1 << 62;
/// What is packed at a time for an update of mapped memory.
const STAGE_BYTES: usize = 8 << 10;

/// An access that is being issued.
pub struct Operation<'a> {
    window: usize,
    access: Access<'a>,
    /// What is left of it, once it has been checked, and how many bytes have been issued.
    rest: Option<Stripes<'a>>,
    done: usize,
    /// The longest read or write to try. It falls with each refusal, and at zero leaves only frames.
    transfer_bytes: usize,
    pub request: Option<usize>,
}

/// Why an access cannot be made.
pub enum Failure {
    /// With the text that says so.
    Outside(String),
    Transport(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Transport(fault)
    }
}

/// Says that `bytes` do not lie in the window of `rank`, which has this unit and, unless it is dynamic, this length.
#[cold]
pub fn outside(bytes: Range<isize>, rank: usize, unit: usize, len: Option<usize>) -> String {
    let Range { start, end } = bytes;
    let are_whole = |len: usize| {
        unit > 1
            && [start, end, len as isize]
                .iter()
                .all(|it| it % unit as isize == 0)
    };
    match len {
        None => format!(
            "the addresses {start:#x}..{end:#x} are not all attached to the window of rank {rank}"
        ),
        Some(len) if are_whole(len) => {
            let [start, end] = [start, end].map(|it| it / unit as isize);
            format!(
                "elements {start}..{end} lie outside the window of rank {rank}, which has {}",
                len / unit
            )
        }
        Some(len) => {
            format!("bytes {start}..{end} lie outside the window of rank {rank}, which has {len}")
        }
    }
}

impl<'a> Operation<'a> {
    pub fn new(window: usize, access: Access<'a>) -> Self {
        Self {
            window,
            access,
            rest: None,
            done: 0,
            transfer_bytes: WINDOW_TRANSFER_BYTES,
            request: None,
        }
    }
}

/// Mapped memory.
impl Windows {
    /// Makes all of an access if its target is mapped, and says whether it was.
    #[inline(always)]
    pub fn access_mapped(&mut self, window: usize, access: &Access) -> Result<bool, String> {
        let window = &self.all[window];
        let Some((neighbour, (span, unit))) = window
            .neighbour(access.rank)
            .and_then(|it| Some((it, it.mapped?)))
        else {
            return Ok(false);
        };
        let (bytes, bounds) = (access.bytes(), access.bounds(unit));
        if bounds.start < 0 || bounds.end as usize > span.len() {
            return Err(outside(bounds, access.rank, unit, Some(span.len())));
        }
        let memory = window.memory_of(neighbour, span);
        // SAFETY: the access lies within the window, which is open, and its layout outlasts this call.
        let place = || unsafe {
            match access.shape {
                Shape::Block => Some(memory.span(bounds.start, bytes).into()),
                Shape::Elements(layout, count) => {
                    memory.elements(access.origin(unit), layout, count)
                }
            }
        };
        match access.action {
            Action::Put(data) => place().unwrap_or(RecvBuffer::EMPTY).copy_from(data),
            Action::Get(buffer) => buffer.copy_from(
                place()
                    .unwrap_or(RecvBuffer::EMPTY)
                    .part(0..bytes)
                    .readable(),
            ),
            Action::Update {
                ref update,
                operand,
                result,
            } => match (access.shape, operand.contiguous()) {
                // SAFETY: as above.
                (Shape::Block, Some(operand)) => unsafe {
                    memory.update(Stripe::block(bounds.start, bytes), update, operand, result);
                },
                // SAFETY: as above.
                _ => unsafe { self.update_in_stripes(memory, access, unit) },
            },
        }
        self.count(Path::Mapped, bytes, 1);
        Ok(true)
    }

    /// # Safety
    /// The access must lie within the window of `memory`, which must be open.
    #[inline(never)]
    unsafe fn update_in_stripes(&mut self, memory: Memory, access: &Access, unit: usize) {
        let Action::Update {
            update,
            operand,
            result,
        } = access.action
        else {
            return;
        };
        let (mut stripes, mut done, bytes) = (access.stripes(unit), 0, access.bytes());
        let longest = STAGE_BYTES.next_multiple_of(update.element_bytes(bytes));
        self.stage.resize(2 * longest, 0);
        // SAFETY: the span is gone before the vector is used again.
        let stage = unsafe { RawSpanMut::of(&mut self.stage) };
        while let Some(stripe) = stripes
            .peek(longest.min(bytes - done))
            .filter(|_| done < bytes)
        {
            let part = done..done + stripe.bytes();
            let own = update.operand_of(part.clone());
            let packed = stage.part(0..own.len());
            operand.pack(own.start, packed);
            let result = if result.is_empty() {
                result
            } else {
                result.part(part.clone())
            };
            // SAFETY: the caller's.
            unsafe { memory.update(stripe, &update, packed.span(), result) };
            stripes.consume(stripe);
            done = part.end;
        }
    }

    #[inline(always)]
    fn count(&mut self, path: Path, bytes: usize, accesses: u64) {
        let volume = &mut self.volumes[path as usize];
        volume.messages += accesses;
        volume.bytes += bytes as u64;
    }
}

/// Memory that only a transport reaches.
impl Windows {
    /// Makes `operation` one that the program has a request for, which is done when it has its buffers back.
    pub fn add_request(&mut self, operation: &mut Operation) -> usize {
        let peer = self.all[operation.window].comm.members()[operation.access.rank];
        *operation
            .request
            .insert(self.requests.insert(Pending { parts: 1, peer }))
    }

    /// Issues as much of an operation as there is room for. It is not issued at all unless it lies within its window.
    pub fn issue(
        &mut self,
        router: &mut Router,
        operation: &mut Operation,
    ) -> Result<Option<Need>, Failure> {
        let (id, access, bytes) = (operation.window, operation.access, operation.access.bytes());
        if operation.rest.is_none() {
            // Other threads' accesses must not keep a flush from ending.
            if self.all[id].flushes > 0 {
                return Ok(Some(Need::Answer(self.all[id].comm.members()[access.rank])));
            }
            if let Some(need) = self.prepare(id, &access)? {
                return Ok(Some(need));
            }
            let link = self.all[id].link(access.rank);
            link.busy_for = link.busy_for.saturating_sub(1);
            operation.rest = link.extent.as_ref().map(|it| access.stripes(it.unit));
        }
        // Another thread's flush may have found the link idle since the last part.
        if !std::mem::replace(&mut self.all[id].link(access.rank).is_active, true) {
            self.all[id].active.push(access.rank);
        }
        while operation.done < bytes {
            let window = &mut self.all[id];
            let link = &window.links[&access.rank];
            let (need, key) = (
                Need::Answer(link.peer as u32),
                link.extent.as_ref().map(|it| it.key.map(drop)),
            );
            let next = operation
                .rest
                .as_mut()
                .and_then(|rest| rest.peek(bytes - operation.done));
            let Some((stripe, key)) = next.zip(key) else {
                break;
            };
            let has_refused = operation.transfer_bytes == 0;
            let path = select::path(
                link,
                key,
                window.is_dynamic,
                &access.action,
                stripe,
                has_refused,
            );
            let before = operation.done;
            let has_room = match path {
                Path::Kernel | Path::Adapter => {
                    self.transfer(router, operation, stripe.block_bytes)?
                }
                _ => self.add_record(router, operation)?,
            };
            self.count(
                path,
                operation.done - before,
                u64::from(operation.done == bytes),
            );
            if !has_room {
                return Ok(Some(need));
            }
        }
        self.end_part(operation.request);
        Ok(None)
    }

    /// Sees to it that the target is locked, if all are to be, and that the access lies within its window.
    fn prepare(&mut self, id: usize, access: &Access) -> Result<Option<Need>, Failure> {
        let window = &mut self.all[id];
        let (is_dynamic, hold_on_all) = (window.is_dynamic, window.hold_on_all);
        let link = window.link(access.rank);
        let need = Need::Answer(link.peer as u32);
        let bounds = link.extent.as_ref().map(|it| access.bounds(it.unit));
        let gap = link
            .extent
            .as_ref()
            .zip(bounds.clone())
            .map(|(extent, bounds)| {
                // The gaps between the blocks need not be attached.
                let is_sane = bounds.start >= 0 && bounds.end < isize::MAX;
                match extent.regions.first_gap(bounds) {
                    Some(_) if is_dynamic && is_sane => {
                        access.stripes(extent.unit).find_map(|stripe| {
                            let block =
                                |offset: isize| offset..offset + stripe.block_bytes as isize;
                            stripe
                                .offsets()
                                .find_map(|it| extent.regions.first_gap(block(it)))
                        })
                    }
                    gap => gap,
                }
            });
        let unknown = match (gap, &link.extent) {
            (Some(None), _) => None,
            (Some(Some(offset)), Some(extent))
                if !is_dynamic || link.question == Question::Denied(offset) =>
            {
                link.question = Question::None;
                let len =
                    (!is_dynamic).then(|| extent.regions.containing(0).map_or(0, |it| it.len()));
                return Err(Failure::Outside(outside(
                    bounds.unwrap_or_default(),
                    access.rank,
                    extent.unit,
                    len,
                )));
            }
            (Some(Some(offset)), _) => Some(offset),
            (None, _) => Some(if is_dynamic {
                access.bounds(1).start
            } else {
                0
            }),
        };
        let must_lock = !link.is_near && !matches!(link.hold, Hold::Held(_));
        if let Some(offset) = unknown
            && std::mem::replace(&mut link.question, Question::Asked) != Question::Asked
        {
            self.tell(id, access.rank, &Record::Describe(offset));
        }
        let need_of_lock = match hold_on_all {
            Hold::Held(kind) if must_lock => self.lock(id, access.rank, kind),
            _ => None,
        };
        Ok(need_of_lock.or(unknown.map(|_| need)))
    }

    /// Starts a read or a write of the next bytes of a block, of which so many are left. Says whether there was room.
    fn transfer(
        &mut self,
        router: &mut Router,
        operation: &mut Operation,
        block_bytes: usize,
    ) -> Result<bool, Fault> {
        let Operation {
            window,
            access,
            request,
            done,
            ..
        } = *operation;
        let link = self.all[window].link(access.rank);
        let rest = operation
            .rest
            .as_mut()
            .expect("the access has been checked");
        let next = rest.peek(block_bytes.min(operation.transfer_bytes));
        let key = link.extent.as_ref().and_then(|it| it.key.ok());
        let Some((stripe, key)) = next.zip(key).filter(|_| link.transfers < WINDOW_TRANSFERS)
        else {
            return Ok(false);
        };
        let (key, part) = (
            key.from_offset(stripe.offset as usize),
            done..done + stripe.bytes(),
        );
        let id = self.transfers.insert(Transfer {
            window,
            rank: access.rank,
            request,
        });
        let start = match access.action {
            Action::Put(data) => {
                let data = data.part(part.clone()).contiguous().unwrap_or(Span::EMPTY);
                let start = router.write(link.peer, key, data, FIRST_TOKEN + id)?;
                link.has_unconfirmed_writes |=
                    !link.is_near && matches!(start, Start::Done | Start::Pending);
                link.burst += usize::from(data.len() <= SHORT_PUT_BYTES);
                start
            }
            Action::Get(buffer) | Action::Update { result: buffer, .. } => {
                let buffer = buffer.contiguous().unwrap_or(RawSpanMut::EMPTY);
                let target = Target::Memory {
                    part: buffer.part(part.clone()),
                    buffer,
                };
                let start = router.read(link.peer, key, target, FIRST_TOKEN + id)?;
                router.submit().map(|()| start)?
            }
        };
        match start {
            Start::Pending => {
                link.transfers += 1;
                request
                    .into_iter()
                    .for_each(|it| self.requests[it].parts += 1);
            }
            _ => _ = self.transfers.remove(id),
        }
        match start {
            Start::Done | Start::Pending => {
                rest.consume(stripe);
                operation.done = part.end;
            }
            Start::Refused if part.len() > MIN_EAGER_BYTES => {
                operation.transfer_bytes = MIN_EAGER_BYTES
            }
            Start::Refused => operation.transfer_bytes = 0,
            Start::Full => self.is_out_of_room = true,
        }
        Ok(start != Start::Full)
    }

    /// Adds a record for the next bytes to the frame that is being filled, and sends that if it is full. Says whether there
    /// was room.
    fn add_record(
        &mut self,
        router: &mut Router,
        operation: &mut Operation,
    ) -> Result<bool, Fault> {
        let Operation {
            window,
            access,
            request,
            done,
            ..
        } = *operation;
        let link = self.outgoing(window, access.rank);
        let rest = operation
            .rest
            .as_mut()
            .expect("the access has been checked");
        let mut longest = access.bytes() - done;
        if longest > link.frame_bytes - HEAD_BYTES {
            longest = link.frame_bytes - HEAD_BYTES;
            if let Action::Update { update, .. } = access.action {
                longest -= longest % update.element_bytes(access.bytes());
            }
        }
        let Some(stripe) = rest.peek(longest) else {
            return Ok(false);
        };
        let part = done..done + stripe.bytes();
        let (record, data, result) = match access.action {
            Action::Put(data) => (
                Record::Put(stripe),
                data.part(part.clone()),
                RecvBuffer::EMPTY,
            ),
            Action::Get(buffer) => (Record::Get(stripe), Span::EMPTY.into(), buffer),
            Action::Update {
                update,
                operand,
                result,
            } => {
                let record = Record::Update {
                    stripe,
                    update,
                    fetches: !result.is_empty(),
                };
                (
                    record,
                    operand.part(update.operand_of(part.clone())),
                    result,
                )
            }
        };
        let is_full = |link: &Link| {
            link.requests.len() > 0
                && link.requests.len() + HEAD_BYTES + data.len() > link.frame_bytes
        };
        if is_full(link) {
            self.send(router)?;
        }
        let link = self.outgoing(window, access.rank);
        if is_full(link)
            || link.expected_bytes + link.expected.len() * HEAD_BYTES > AWAITED_REPLY_BYTES
        {
            return Ok(false);
        }
        link.requests.add_record(&record, |room| data.pack(0, room));
        link.has_unconfirmed_records = true;
        if !result.is_empty() {
            link.expect(part.len(), result.part(part.clone()), request);
            request
                .into_iter()
                .for_each(|it| self.requests[it].parts += 1);
        }
        rest.consume(stripe);
        operation.done = part.end;
        Ok(true)
    }

    fn end_part(&mut self, request: Option<usize>) {
        request
            .into_iter()
            .for_each(|it| self.requests[it].parts -= 1);
    }

    /// Takes the next bytes of the replies from `rank`.
    #[inline]
    pub(super) fn on_replies(
        &mut self,
        window: usize,
        rank: usize,
        mut bytes: Span,
    ) -> Result<(), Violation> {
        let link = self.all[window].link(rank);
        require(
            bytes.len() <= link.expected_bytes,
            "a reply has been asked for",
        )?;
        link.expected_bytes -= bytes.len();
        while let Some(next) = link.expected.front_mut().filter(|_| !bytes.is_empty()) {
            let piece = bytes.first(next.bytes);
            if !next.buffer.is_empty() {
                next.buffer.unpack(next.buffer.len() - next.bytes, piece);
            }
            next.bytes -= piece.len();
            bytes = bytes.part(piece.len()..bytes.len());
            if next.bytes == 0 {
                next.request
                    .into_iter()
                    .for_each(|it| self.requests[it].parts -= 1);
                link.expected.pop_front();
            }
        }
        Ok(())
    }

    /// Takes an event that is no frame, and says whether it was only for a window.
    #[inline(never)]
    pub fn on_transfer_event(&mut self, event: &Event) -> bool {
        self.news += 1;
        self.is_out_of_room = false;
        let (token, has_ended) = match *event {
            Event::Read(token) | Event::Written(token) => (token, true),
            Event::Piece { token, .. } => (token, false),
            _ => return false,
        };
        let Some(id) = token.checked_sub(FIRST_TOKEN) else {
            return false;
        };
        // The router has counted it as a frame to this rank itself.
        self.traffic += 2;
        if let Some(Transfer {
            window,
            rank,
            request,
        }) = has_ended.then(|| self.transfers.remove(id)).flatten()
        {
            self.all[window].link(rank).transfers -= 1;
            self.end_part(request);
        }
        true
    }
}

/// Completion.
impl Windows {
    /// Completes this rank's accesses to `rank`, or to all ranks: at their targets, or only so far that the program has its
    /// buffers back.
    #[inline(always)]
    pub fn flush(
        &mut self,
        router: &mut Router,
        id: usize,
        rank: Option<usize>,
        is_remote: bool,
    ) -> Result<Option<Need>, Fault> {
        match self.all[id].active.is_empty() {
            true => Ok(None),
            false => self.flush_links(router, id, rank, is_remote),
        }
    }

    #[inline(never)]
    fn flush_links(
        &mut self,
        router: &mut Router,
        id: usize,
        only: Option<usize>,
        is_remote: bool,
    ) -> Result<Option<Need>, Fault> {
        let mut need = None;
        let positions = match only {
            Some(rank) => self.all[id]
                .active
                .iter()
                .rposition(|&it| it == rank)
                .map_or(0..0, |it| it..it + 1),
            None => 0..self.all[id].active.len(),
        };
        for position in positions.rev() {
            let rank = self.all[id].active[position];
            if is_remote {
                self.confirm(router, id, rank)?;
            }
            let window = &mut self.all[id];
            let link = window.links.get_mut(&rank).expect("the link has been made");
            if !link.is_locally_complete() {
                need = Some(Need::Answer(link.peer as u32));
            } else if !link.has_unconfirmed_writes && !link.has_unconfirmed_records {
                link.is_active = false;
                link.burst = 0;
                window.active.swap_remove(position);
            }
        }
        // After a local flush the program may go on with many more accesses, which should share the frame.
        if need.is_some() {
            self.send(router)?;
        }
        Ok(need)
    }

    /// Asks for a sign that all accesses to `rank` so far have taken effect. A record follows the writes as a read does.
    fn confirm(&mut self, router: &mut Router, window: usize, rank: usize) -> Result<(), Fault> {
        let link = self.all[window].link(rank);
        if let Some(Ok(key)) = link.extent.as_ref().map(|it| it.key)
            && link.has_unconfirmed_writes
            && !link.has_unconfirmed_records
        {
            let id = self.transfers.insert(Transfer {
                window,
                rank,
                request: None,
            });
            if router.read(link.peer, key, Target::Pieces(1), FIRST_TOKEN + id)? == Start::Pending {
                link.transfers += 1;
                link.has_unconfirmed_writes = false;
                return router.submit();
            }
            self.transfers.remove(id);
        }
        if std::mem::take(&mut link.has_unconfirmed_writes) | link.has_unconfirmed_records {
            link.expect(1, RecvBuffer::EMPTY, None);
            self.tell(window, rank, &Record::Flush);
        }
        Ok(())
    }

    /// Notes whether `access` only looks again at what the last one has.
    #[inline(always)]
    pub(super) fn note(&mut self, access: &Access) {
        let comparand = match access.action {
            Action::Get(_)
            | Action::Update {
                update: Update::Fetch(_),
                ..
            } => Some(0),
            Action::Update {
                update: Update::CompareSwap,
                operand,
                ..
            } => operand.contiguous().map(|it| {
                (0..it.len()).fold(0u8, |sum, at| {
                    sum.wrapping_mul(31).wrapping_add(it.read(at))
                })
            }),
            _ => None,
        };
        let look = comparand.map(|it| (access.rank, access.displacement, it));
        let last = std::mem::replace(&mut self.polling.last_look, look);
        self.changes += u64::from(look.is_none() || look != last);
    }
}
