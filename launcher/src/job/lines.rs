//! Merges the ranks' streams into the launcher's own in whole lines, or writes them to the files of `--output-dir`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::reprint::Reprint;
use crate::args::Args;
use crate::file_error;
use crate::protocol::Stream;

/// An unfinished line is shown when it is this long, since it may not be text at all.
const MAX_LINE_BYTES: usize = 4 << 20;

pub struct LineWriter {
    stdout: Sink,
    stderr: Sink,
    output_dir: Option<PathBuf>,
    is_tagged: bool,
    is_timestamped: bool,
    /// The start of a line that waits for its newline.
    unfinished: BTreeMap<Stream, Vec<u8>>,
    pub reprint: Option<Reprint>,
}

/// The launcher's standard output or standard error.
struct Sink {
    file: File,
    /// The rank whose unfinished line was the last thing written here.
    open_line: Option<usize>,
}

impl Sink {
    fn new(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self {
            file: stream.as_fd().try_clone_to_owned()?.into(),
            open_line: None,
        })
    }

    /// Ends a rank's open line first.
    fn write_line(&mut self, line: &str) -> io::Result<()> {
        let line_break = self.open_line.take().map_or("", |_| "\n");
        self.write_all(format!("{line_break}{line}\n").as_bytes())
    }

    /// Like `Write::write_all`, but another process may have left the descriptor non-blocking.
    fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.file.write(bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn file_of(folder: &Path, stream: Stream) -> PathBuf {
    let extension = if stream.is_stderr { "err" } else { "out" };
    folder.join(format!("rank-{}.{extension}", stream.rank))
}

/// Creates or empties both files of every rank, so that none is left from an earlier job.
fn create_files(folder: &Path, ranks: usize) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for stream in (0..ranks).flat_map(Stream::both) {
        File::create(file_of(folder, stream))?;
    }
    Ok(())
}

impl LineWriter {
    pub fn new(args: &Args, ranks: usize) -> io::Result<Self> {
        if let Some(folder) = &args.output_dir {
            create_files(folder, ranks).map_err(file_error("--output-dir", folder))?;
        }
        Ok(Self {
            stdout: Sink::new(io::stdout())?,
            stderr: Sink::new(io::stderr())?,
            output_dir: args.output_dir.clone(),
            is_tagged: args.tag_output,
            is_timestamped: args.timestamp_output,
            unfinished: BTreeMap::new(),
            reprint: None,
        })
    }

    fn sink(&mut self, stream: Stream) -> &mut Sink {
        if stream.is_stderr {
            &mut self.stderr
        } else {
            &mut self.stdout
        }
    }

    /// Writes the lines that `bytes` finishes, and keeps the rest.
    pub fn write(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if let Some(folder) = &self.output_dir {
            // Opened each time, so that a large job needs no descriptors.
            let path = file_of(folder, stream);
            return File::options()
                .append(true)
                .create(true)
                .open(path)?
                .write_all(bytes);
        }
        let mut text = self.unfinished.remove(&stream).unwrap_or_default();
        let last_newline = bytes.iter().rposition(|&byte| byte == b'\n');
        let whole_lines_end = last_newline.map_or(0, |at| text.len() + at + 1);
        text.extend_from_slice(bytes);
        // More of a line whose start is showing already need not wait.
        let extends_open_line =
            last_newline.is_none() && self.sink(stream).open_line == Some(stream.rank);
        let is_too_long = text.len() - whole_lines_end >= MAX_LINE_BYTES;
        // Nor need a line that is being redrawn. A carriage return at the very end may be the start of a CRLF.
        let unchecked = whole_lines_end.max((text.len() - bytes.len()).saturating_sub(1));
        let is_redrawn = text[unchecked..]
            .split_last()
            .is_some_and(|(_, rest)| rest.contains(&b'\r'));
        let ready_end = if extends_open_line || is_too_long || is_redrawn {
            text.len()
        } else {
            whole_lines_end
        };
        let shown = self.show(stream, &text[..ready_end]);
        text.drain(..ready_end);
        if !text.is_empty() {
            self.unfinished.insert(stream, text);
        }
        shown
    }

    pub fn has_unfinished_lines(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn flush_unfinished_lines(&mut self) -> io::Result<()> {
        for (stream, text) in std::mem::take(&mut self.unfinished) {
            self.show(stream, &text)?;
        }
        Ok(())
    }

    fn show(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let mut prefix = String::new();
        if self.is_timestamped {
            prefix += &format!("{} ", humantime::format_rfc3339_millis(SystemTime::now()));
        }
        if self.is_tagged {
            prefix += &format!("[{}] ", stream.rank);
        }
        let mut reprint = self.reprint.take();
        let sink = self.sink(stream);
        let mut text = Vec::new();
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if reprint.as_mut().is_some_and(|it| it.repeats(stream, line)) {
                continue;
            }
            if sink.open_line != Some(stream.rank) {
                // End another rank's open line, so that no line mixes two ranks.
                if sink.open_line.is_some() {
                    text.push(b'\n');
                }
                text.extend_from_slice(prefix.as_bytes());
            }
            text.extend_from_slice(line);
            sink.open_line = (!line.ends_with(b"\n")).then_some(stream.rank);
        }
        let written = sink.write_all(&text);
        self.reprint = reprint;
        written
    }

    /// Writes a message of the launcher's own to standard error.
    pub fn say(&mut self, message: &str) -> io::Result<()> {
        self.stderr.write_line(&format!("rmpirun: {message}"))
    }

    /// Writes a line of the launcher's own to standard output.
    pub fn print(&mut self, line: &str) -> io::Result<()> {
        self.stdout.write_line(line)
    }
}
