//! One rank moves its own data. Each run is written by itself. Small pieces are read with their gaps, which is called
//! data sieving (Thakur, Gropp and Lusk, "Data sieving and collective I/O in ROMIO", 1999).

use rmpi_engine::{FileUse, RecvBuffer, SendBuffer, Span, SpanMut, Stripe};

use crate::disk::Disk;
use crate::error::{Outcome, Step};
use crate::region::{Access, Cursor, Data, Piece, layout_of};

/// How much of a buffer with gaps is packed at a time.
const CHUNK_BYTES: usize = 4 << 20;
/// What is read at a time to be sieved, unless the file system's blocks are longer. It stays in the level-2 cache.
const SIEVE_BYTES: usize = 256 << 10;
const MAX_SIEVE_BYTES: usize = 4 << 20;
/// A system call costs about as much as copying this.
const CALL_BYTES: usize = 8 << 10;

/// Gives the bytes that were moved.
pub fn transfer(disk: &Disk, access: Access, used: &mut FileUse) -> Outcome<usize> {
    let mut cursor = access.region.cursor();
    let moved = match access.data {
        Data::Write(data) => write(disk, &mut cursor, data, used).map(|()| data.len()),
        Data::Read(buffer) | Data::ReadExact(buffer) => read(disk, &mut cursor, buffer, used),
    }?;
    if access.data.is_missed_by(moved) {
        return Err(Step::TooShort.fault());
    }
    Ok(moved)
}

fn write(disk: &Disk, cursor: &mut Cursor, data: SendBuffer, used: &mut FileUse) -> Outcome {
    if let Some(data) = data.contiguous() {
        return write_runs(disk, cursor, data, used);
    }
    let mut chunk = vec![0u8; data.len().min(CHUNK_BYTES)];
    for start in (0..data.len()).step_by(CHUNK_BYTES) {
        chunk.truncate(data.len() - start);
        // SAFETY: the span is gone before the vector is used again.
        data.pack(start, unsafe { SpanMut::of(&mut chunk) });
        write_runs(disk, cursor, chunk[..].into(), used)?;
    }
    Ok(())
}

/// Writes `data` as the cursor's next bytes.
fn write_runs(disk: &Disk, cursor: &mut Cursor, data: Span, used: &mut FileUse) -> Outcome {
    let first = cursor.passed;
    cursor.end = first + data.len();
    while let Some((offset, run)) = cursor.take_run() {
        disk.write(offset, data.part(run.start - first..run.end - first), used)?;
    }
    Ok(())
}

fn read(
    disk: &Disk,
    cursor: &mut Cursor,
    buffer: RecvBuffer,
    used: &mut FileUse,
) -> Outcome<usize> {
    let near = disk.block_bytes.max(CALL_BYTES);
    let sieve_bytes = disk.block_bytes.clamp(SIEVE_BYTES, MAX_SIEVE_BYTES);
    let mut sieve = Vec::new();
    while let Some(next) = cursor.peek() {
        let is_last = cursor.passed + next.block_bytes == buffer.len();
        if let Some(buffer) = buffer.contiguous()
            && (is_last || !is_dense(next, near))
            && let Some((offset, run)) = cursor.take_run()
        {
            let count = disk.read(offset, buffer.part(run.clone()), used)?;
            if count < run.len() {
                return Ok(run.start + count);
            }
            continue;
        }

        let start = next.offset as u64;
        let take = |cursor: &mut Cursor, bytes: usize| {
            let follows = |stripe: Stripe, pieces: &[Piece]| {
                let gap =
                    |last: &Piece| ((stripe.offset as u64 - start) as usize).abs_diff(last.end());
                pieces.last().is_none_or(|last| {
                    gap(last) <= near && is_dense(stripe, near) && pieces.len() < SIEVE_BYTES
                })
            };
            layout_of(&cursor.take_pieces(start..start + bytes as u64, follows), 0)
        };
        let before = cursor.clone();
        let mut layout = take(
            cursor,
            if is_dense(next, near) {
                sieve_bytes
            } else {
                next.block_bytes.min(CHUNK_BYTES)
            },
        );
        sieve.resize(layout.bounds().end as usize, 0u8);
        // SAFETY: the span is gone before the vector is used again.
        let count = disk.read(start, unsafe { SpanMut::of(&mut sieve) }, used)?;
        if count < sieve.len() {
            *cursor = before.clone();
            layout = take(cursor, count);
            cursor.end = cursor.passed;
        }
        // SAFETY: the layout lies within the vector, and both outlive the copy.
        let wanted = unsafe { SendBuffer::new(sieve.as_ptr(), 1, &layout) };
        buffer
            .part(before.passed..cursor.passed)
            .copy_from(wanted.expect("a layout's size fits"));
    }
    Ok(cursor.passed)
}

/// Whether its blocks are short and close enough to be sieved.
fn is_dense(stripe: Stripe, near: usize) -> bool {
    stripe.block_bytes <= near && (stripe.count == 1 || stripe.stride.unsigned_abs() <= near)
}
