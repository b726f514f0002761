//! A rank's wake-up socket, an abstract datagram socket. Any datagram wakes the rank, and one with the job's secret brings it the node's
//! shared memory. It is one descriptor for a rank however many share the node, and leaves no file behind.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, UnixCredentials, sockopt,
};
use rmpi_control::gate::{self, GREETING_BYTES, Secret};

/// The most descriptors that Linux lets one datagram carry.
const MAX_DESCRIPTORS: usize = 253;

pub struct WakeupSocket {
    socket: UnixDatagram,
    /// Random, so that nobody can take the name first.
    pub id: u64,
}

fn name(id: u64) -> String {
    format!("rmpi-{id:016x}")
}

impl WakeupSocket {
    pub fn new() -> io::Result<Self> {
        let id = u64::from_ne_bytes(gate::random()?);
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name(id))?)?;
        socket.set_nonblocking(true)?;
        socket::setsockopt(&socket, sockopt::PassCred, &true)?;
        Ok(Self { socket, id })
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Wakes the owner of socket `id`. If it is gone, the launcher ends the job.
    #[cold]
    pub fn wake(&self, id: u64) {
        let Ok(address) = SocketAddr::from_abstract_name(name(id)) else {
            return;
        };
        if self
            .socket
            .send_to_addr(&[0], &address)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
            // Either the sleeper's socket is full, or unread wake-ups to other ranks have used up this socket's send
            // buffer. A fresh socket has a buffer of its own.
            let _ = UnixDatagram::unbound().and_then(|spare| {
                spare.set_nonblocking(true)?;
                spare.send_to_addr(&[0], &address)
            });
        }
    }

    /// Blocks until a datagram has come, or `other` is readable.
    pub fn wait(&self, other: RawFd) -> io::Result<()> {
        // SAFETY: the kernel only looks at it.
        let both = [self.socket.as_fd(), unsafe {
            BorrowedFd::borrow_raw(other)
        }];
        match poll(
            &mut both.map(|it| PollFd::new(it, PollFlags::POLLIN)),
            PollTimeout::NONE,
        ) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Forgets past wake-ups. A stranger who keeps sending cannot hold the rank here.
    pub fn drain(&self) {
        (0..1024).find(|_| self.socket.recv(&mut [0]).is_err());
    }

    /// Sends `file` to the owner of socket `id`, who is rank `to`.
    pub fn hand_over(file: &File, secret: &Secret, id: u64, to: usize) -> io::Result<()> {
        let socket = UnixDatagram::unbound()?;
        let address = UnixAddr::new_abstract(name(id).as_bytes())?;
        let greeting = secret.greeting(0, to);
        let descriptors = [file.as_raw_fd()];
        let bytes = [IoSlice::new(&greeting)];
        let rights = [ControlMessage::ScmRights(&descriptors)];
        loop {
            match socket::sendmsg(
                socket.as_raw_fd(),
                &bytes,
                &rights,
                MsgFlags::empty(),
                Some(&address),
            ) {
                Err(Errno::EINTR) => {}
                // The kernel limits the descriptors in flight, until ranks collect them.
                Err(Errno::ETOOMANYREFS) => std::thread::yield_now(),
                sent => return sent.map(drop).map_err(io::Error::from),
            }
        }
    }

    /// The file that was handed over to this rank, `me`, if it has come. Anything from a stranger is dropped.
    pub fn collect(&self, secret: &Secret, me: usize) -> io::Result<Option<File>> {
        let mut space = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS], UnixCredentials);
        loop {
            let mut greeting = [0; GREETING_BYTES];
            let mut bytes = [IoSliceMut::new(&mut greeting)];
            let datagram = match socket::recvmsg::<()>(
                self.descriptor(),
                &mut bytes,
                Some(&mut space),
                MsgFlags::MSG_CMSG_CLOEXEC,
            ) {
                Err(Errno::EAGAIN) => return Ok(None),
                datagram => datagram?,
            };
            let mut files = Vec::new();
            let mut is_own_user = false;
            for attachment in datagram.cmsgs()? {
                match attachment {
                    ControlMessageOwned::ScmRights(descriptors) => {
                        // SAFETY: the kernel has just opened these for this process, and nothing else knows them.
                        files.extend(
                            descriptors
                                .into_iter()
                                .map(|descriptor| unsafe { File::from_raw_fd(descriptor) }),
                        );
                    }
                    ControlMessageOwned::ScmCredentials(sender) => {
                        is_own_user = sender.uid() == nix::unistd::getuid().as_raw()
                    }
                    _ => {}
                }
            }
            if is_own_user && secret.greeter(&greeting, me).is_some() {
                return Ok(files.pop());
            }
        }
    }
}
