//! The ranks' output, in whole lines.
//!
//! A thread writes it, so a slow reader holds up nothing else. An agent may send only as much as has been written, so
//! it is the ranks that wait, and memory does not grow.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use mio::Waker;

use crate::args::Args;
use crate::plan::about;
use crate::protocol::CHUNK_BYTES;

/// An unfinished line is shown when the whole job has been quiet for this long, since it may be a prompt.
const QUIET: Duration = Duration::from_millis(500);
/// Or when it is this long, since it may not be text at all.
const MAX_LINE_BYTES: usize = 4 << 20;

/// How much output one of `nodes` agents may have under way.
pub fn window_bytes(nodes: usize) -> usize {
    ((64 << 20) / nodes).clamp(CHUNK_BYTES / 4, 8 * CHUNK_BYTES)
}

/// A rank, and whether this is its standard error.
type Stream = (usize, bool);

enum Task {
    Write(usize, Stream, Vec<u8>),
    Say(String),
    FlushRanks,
}

/// The node that may send more, and how much; or why a write failed.
type Receipt = io::Result<(usize, usize)>;

pub struct Output {
    tasks: mpsc::Sender<Task>,
    /// One `None` for each task, after any receipt.
    receipts: mpsc::Receiver<Option<Receipt>>,
    unfinished: usize,
}

impl Output {
    pub fn start(args: &Args, ranks: usize, waker: Arc<Waker>) -> io::Result<Self> {
        if let Some(folder) = &args.output_dir {
            let mut streams = (0..ranks).flat_map(|rank| [(rank, false), (rank, true)]);
            let created = fs::create_dir_all(folder).and_then(|()| {
                streams.try_for_each(|it| File::create(file_of(folder, it)).map(drop))
            });
            created.map_err(about("--output-dir", folder))?;
        }
        let mut writer = Writer {
            sinks: [
                io::stdout().as_fd().try_clone_to_owned()?.into(),
                io::stderr().as_fd().try_clone_to_owned()?.into(),
            ],
            folder: args.output_dir.clone(),
            is_tagged: args.tag_output,
            unfinished: BTreeMap::new(),
            open_lines: [None; 2],
        };
        let ((tasks, inbox), (outbox, receipts)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            loop {
                let task = if writer.unfinished.is_empty() {
                    inbox.recv().map_err(Into::into)
                } else {
                    inbox.recv_timeout(QUIET)
                };
                let (written, credit) = match &task {
                    Ok(Task::Write(node, stream, bytes)) => {
                        (writer.write(*stream, bytes), Some(Ok((*node, bytes.len()))))
                    }
                    Ok(Task::Say(words)) => (writer.say(words), None),
                    Ok(Task::FlushRanks) | Err(RecvTimeoutError::Timeout) => {
                        (writer.show_unfinished(), None)
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                };
                let receipts = written
                    .err()
                    .map(Err)
                    .into_iter()
                    .chain(credit)
                    .map(Some)
                    .chain(task.is_ok().then_some(None));
                receipts.for_each(|receipt| _ = outbox.send(receipt));
                let _ = waker.wake();
            }
        })?;
        Ok(Self {
            tasks,
            receipts,
            unfinished: 0,
        })
    }

    fn give(&mut self, task: Task) {
        self.unfinished += usize::from(self.tasks.send(task).is_ok());
    }

    pub fn write(&mut self, node: usize, rank: usize, is_error: bool, bytes: Vec<u8>) {
        self.give(Task::Write(node, (rank, is_error), bytes));
    }

    /// The launcher's own words, in their turn.
    pub fn say(&mut self, words: String) {
        self.give(Task::Say(words));
    }

    /// Writes the lines that will never be finished.
    pub fn flush_ranks(&mut self) {
        self.give(Task::FlushRanks);
    }

    pub fn next_receipt(&mut self) -> Option<Receipt> {
        self.receipts.try_iter().find_map(|receipt| {
            self.unfinished -= usize::from(receipt.is_none());
            receipt
        })
    }

    /// Whether everything has been written, as far as [`Self::next_receipt`] has seen.
    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
    }
}

fn file_of(folder: &Path, (rank, is_error): Stream) -> PathBuf {
    folder.join(format!(
        "rank-{rank}.{}",
        if is_error { "err" } else { "out" }
    ))
}

struct Writer {
    sinks: [File; 2],
    folder: Option<PathBuf>,
    is_tagged: bool,
    unfinished: BTreeMap<Stream, Vec<u8>>,
    /// For each sink, the rank that is in the middle of a line there.
    open_lines: [Option<usize>; 2],
}

impl Writer {
    fn write(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if let Some(folder) = &self.folder {
            // Opened each time, so that a large job needs no descriptors.
            return File::options()
                .append(true)
                .create(true)
                .open(file_of(folder, stream))?
                .write_all(bytes);
        }
        let mut text = self.unfinished.remove(&stream).unwrap_or_default();
        let line_end = bytes
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| text.len() + last + 1);
        text.extend_from_slice(bytes);
        let is_shown_already =
            self.open_lines[usize::from(stream.1)] == Some(stream.0) && line_end == 0;
        let ready = if text.len() - line_end >= MAX_LINE_BYTES || is_shown_already {
            text.len()
        } else {
            line_end
        };
        let shown = self.show(stream, &text[..ready]);
        text.drain(..ready);
        self.unfinished
            .extend((!text.is_empty()).then_some((stream, text)));
        shown
    }

    fn show_unfinished(&mut self) -> io::Result<()> {
        std::mem::take(&mut self.unfinished)
            .into_iter()
            .try_for_each(|(stream, text)| self.show(stream, &text))
    }

    fn show(&mut self, (rank, is_error): Stream, bytes: &[u8]) -> io::Result<()> {
        let (open_line, mut text) = (&mut self.open_lines[usize::from(is_error)], Vec::new());
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if *open_line != Some(rank) {
                text.extend(open_line.map(|_| b'\n'));
                if self.is_tagged {
                    write!(text, "[{rank}] ")?;
                }
            }
            text.extend_from_slice(line);
            *open_line = (!line.ends_with(b"\n")).then_some(rank);
        }
        write_patiently(&self.sinks[usize::from(is_error)], &text)
    }

    fn say(&mut self, words: &str) -> io::Result<()> {
        let gap = self.open_lines[1].take().map_or("", |_| "\n");
        write_patiently(
            &self.sinks[1],
            format!("{gap}rmpirun: {words}\n").as_bytes(),
        )
    }
}

/// Another process may have left the descriptor non-blocking.
fn write_patiently(mut sink: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match sink.write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
