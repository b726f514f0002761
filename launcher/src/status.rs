//! `rmpirun --status`. The launcher and each agent listen on an abstract socket, and tell a caller of the same user what
//! the ranks are doing.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use mio::net::UnixListener;
use mio::{Interest, Registry, Token};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;

use crate::{FAILURE, say};

/// How long a job gets to answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// An answer has the text, this, and then the JSON.
pub const SEPARATOR: char = '\0';

/// The job's number and the listener's process id follow it.
fn prefix() -> String {
    format!("rmpi-status-{}-", geteuid())
}

pub fn is_own_user(socket: &impl AsFd) -> bool {
    getsockopt(socket, PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

pub struct Listener {
    /// Absent if somebody else has the name. The job can run without it.
    socket: Option<UnixListener>,
    callers: Vec<mio::net::UnixStream>,
}

impl Listener {
    /// An event for `token` means that [`Self::has_new_caller`] may be true.
    pub fn new(job: u32, registry: &Registry, token: Token) -> Self {
        let listen = || {
            let name = format!("{}{job:08x}-{}", prefix(), std::process::id());
            let mut socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
            registry
                .register(&mut socket, token, Interest::READABLE)
                .map(|()| socket)
        };
        Self {
            socket: listen().ok(),
            callers: Vec::new(),
        }
    }

    pub fn has_new_caller(&mut self) -> bool {
        let before = self.callers.len();
        while let Some(Ok((caller, _))) = self.socket.as_ref().map(UnixListener::accept) {
            self.callers.extend(Some(caller).filter(is_own_user));
        }
        self.callers.len() > before
    }

    /// Answers all callers, and hangs up. A table of states fits a socket's buffer.
    pub fn answer(&mut self, text: &str) {
        for mut caller in self.callers.drain(..) {
            let _ = caller.write_all(text.as_bytes());
        }
    }
}

/// Prints the state of each of this user's jobs on this machine, and returns the exit status.
pub fn run(is_json: bool) -> io::Result<u8> {
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let prefix = prefix();
    let names = sockets
        .lines()
        .filter_map(|line| line.rsplit(' ').next()?.strip_prefix('@'));
    let mut jobs = HashSet::new();
    let mut status = 0;
    for name in names {
        let Some((job, pid)) = name
            .strip_prefix(&prefix)
            .and_then(|rest| rest.split_once('-'))
        else {
            continue;
        };
        if jobs.contains(job) {
            continue;
        }
        match ask(name) {
            // The job has just ended.
            Ok(text) if text.is_empty() => continue,
            Ok(answer) => {
                let (text, json) = answer.rsplit_once(SEPARATOR).unwrap_or((&answer, "null"));
                writeln!(io::stdout(), "{}", if is_json { json } else { text })?;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                say(&format!(
                    "the job of process {pid} does not answer\n  It may be paused."
                ));
                status = FAILURE;
            }
            Err(_) => continue,
        }
        jobs.insert(job);
    }
    if jobs.is_empty() {
        say(
            "no job of yours runs on this machine\n  Ask where its rmpirun runs, or on one of its nodes.",
        );
        status = FAILURE;
    }
    Ok(status)
}

fn ask(name: &str) -> io::Result<String> {
    let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    let mut text = String::new();
    if is_own_user(&socket) {
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.read_to_string(&mut text)?;
    }
    Ok(text)
}
