//! The thread that writes the ranks' output and the launcher's own messages, and the flow control in front of it.
//!
//! With a thread, a slow reader holds up nothing else. An agent may send only an allowance ahead of what has been written,
//! so it is the ranks that wait, and memory does not grow.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use mio::Waker;

use super::lines::LineWriter;
use super::reprint::Reprint;
use crate::args::Args;
use crate::protocol::{CHUNK_BYTES, Stream};

/// An unfinished line is shown when the whole job has been quiet for this long, since it may be a prompt.
const QUIET_TIME: Duration = Duration::from_millis(500);
/// How much output all agents together should have under way.
const TOTAL_ALLOWANCE_BYTES: usize = 64 << 20;

/// How much output one of `nodes` agents may have under way.
pub fn allowance_bytes(nodes: usize) -> usize {
    (TOTAL_ALLOWANCE_BYTES / nodes).clamp(CHUNK_BYTES / 4, 8 * CHUNK_BYTES)
}

enum Task {
    Write {
        node: usize,
        stream: Stream,
        bytes: Vec<u8>,
    },
    Say(String),
    Print(String),
    LeaveOut(Reprint),
    FlushUnfinishedLines,
}

/// The result of a write by the thread.
pub struct Written {
    /// Present if that was output from an agent, whether or not the write has succeeded.
    pub credit: Option<Credit>,
    pub result: io::Result<()>,
}

/// How much more output a node may send.
pub struct Credit {
    pub node: usize,
    pub bytes: usize,
}

enum Report {
    TaskDone(Written),
    /// The thread has written unfinished lines by itself, after [`QUIET_TIME`].
    QuietFlush(io::Result<()>),
}

pub struct Output {
    tasks: mpsc::Sender<Task>,
    reports: mpsc::Receiver<Report>,
    pending_tasks: usize,
}

impl Output {
    /// Starts the thread, which uses `waker` whenever [`Self::next_written`] has something.
    pub fn start(args: &Args, ranks: usize, waker: Arc<Waker>) -> io::Result<Self> {
        let mut writer = LineWriter::new(args, ranks)?;
        let (tasks, task_receiver) = mpsc::channel();
        let (report_sender, reports) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            while let Some(report) = serve_one(&mut writer, &task_receiver) {
                let _ = report_sender.send(report);
                let _ = waker.wake();
            }
        })?;
        Ok(Self {
            tasks,
            reports,
            pending_tasks: 0,
        })
    }

    fn submit(&mut self, task: Task) {
        if self.tasks.send(task).is_ok() {
            self.pending_tasks += 1;
        }
    }

    /// Writes output that has come from `node`.
    pub fn write(&mut self, node: usize, stream: Stream, bytes: Vec<u8>) {
        self.submit(Task::Write {
            node,
            stream,
            bytes,
        });
    }

    /// Writes a message of the launcher's own, after the output that has come so far.
    pub fn say(&mut self, message: String) {
        self.submit(Task::Say(message));
    }

    /// The same for a line on standard output.
    pub fn print(&mut self, line: String) {
        self.submit(Task::Print(line));
    }

    /// Leaves `reprint` out of the output to come.
    pub fn leave_out(&mut self, reprint: Reprint) {
        self.submit(Task::LeaveOut(reprint));
    }

    /// Writes the lines that still lack their newline.
    pub fn flush_unfinished_lines(&mut self) {
        self.submit(Task::FlushUnfinishedLines);
    }

    pub fn next_written(&mut self) -> Option<Written> {
        match self.reports.try_recv().ok()? {
            Report::TaskDone(written) => {
                self.pending_tasks -= 1;
                Some(written)
            }
            Report::QuietFlush(result) => Some(Written {
                credit: None,
                result,
            }),
        }
    }

    /// Whether everything has been written, as far as [`Self::next_written`] has seen.
    pub fn is_idle(&self) -> bool {
        self.pending_tasks == 0
    }
}

/// Waits for the next task and does it. Returns `None` once the [`Output`] has been dropped.
fn serve_one(writer: &mut LineWriter, tasks: &mpsc::Receiver<Task>) -> Option<Report> {
    let task = if writer.has_unfinished_lines() {
        match tasks.recv_timeout(QUIET_TIME) {
            Ok(task) => task,
            Err(RecvTimeoutError::Timeout) => {
                return Some(Report::QuietFlush(writer.flush_unfinished_lines()));
            }
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    } else {
        tasks.recv().ok()?
    };
    let mut credit = None;
    let result = match task {
        Task::Write {
            node,
            stream,
            bytes,
        } => {
            credit = Some(Credit {
                node,
                bytes: bytes.len(),
            });
            writer.write(stream, &bytes)
        }
        Task::Say(message) => writer.say(&message),
        Task::Print(line) => writer.print(&line),
        Task::LeaveOut(reprint) => {
            writer.reprint = Some(reprint);
            Ok(())
        }
        Task::FlushUnfinishedLines => writer.flush_unfinished_lines(),
    };
    Some(Report::TaskDone(Written { credit, result }))
}
