//! How a rank joins its job, leaves it, or ends it.

use std::io;

use rmpi_control::message::{Failure, Summary};
use rmpi_control::system::clock_ns;
use rmpi_transport::{Fabric, Fault};

use crate::messages::Messages;
use crate::trace::Trace;
use crate::waiting::Awaited;
use crate::{Bootstrap, Call, Engine, Error, ErrorKind, Result, Settings};

impl Engine {
    /// Joins the job that this process was started in.
    pub fn join() -> Result<Self> {
        let link =
            Bootstrap::join().map_err(|error| Error::new(ErrorKind::Startup, error.to_string()))?;
        Self::start(link, Settings::from_environment())
    }

    /// Meets the other ranks at the far end of `link`.
    pub fn start(
        mut link: Bootstrap,
        settings: std::result::Result<Settings, String>,
    ) -> Result<Self> {
        let opened = settings
            .map_err(Fault::from)
            .and_then(|settings| Ok((Fabric::open(&mut link, &settings)?, settings)));
        let (fabric, settings) = opened.map_err(|fault| {
            link.give_up(Failure {
                message: format!(": {}", fault.message()),
                is_echo: false,
            });
            Error::new(ErrorKind::Startup, fault.message())
        })?;
        let me = link.welcome();
        Ok(Self {
            is_unusual: me.traced,
            messages: Messages::new(
                (me.rank, me.size),
                &fabric,
                &settings,
                me.traced.then(|| Trace::new(me.size)),
            ),
            fabric,
            link,
            schedules: Default::default(),
            running: Vec::new(),
            workspace: Default::default(),
            call: Call {
                name: "start",
                site: None,
            },
            ended: None,
            panic: None,
            unchecked_polls: 0,
            started_ns: clock_ns(),
            waited_ns: 0,
        })
    }

    /// This rank's number in the world, and the world's size.
    pub fn place(&self) -> (usize, usize) {
        (self.link.welcome().rank, self.link.welcome().size)
    }

    /// Whether there is no launcher to tell the user of a failure.
    pub fn is_alone(&self) -> bool {
        self.link.is_alone()
    }

    /// Passes the closing barrier, and only then takes the transports down: a peer may need them until that moment.
    pub fn finalize(&mut self) -> Result<()> {
        self.link
            .start_closing()
            .map_err(|error| self.stopped(error))?;
        self.block_until(Awaited::Release, |engine| engine.link.is_released())?;
        self.poll_until(|_| false)?;
        self.messages.forget_all();
        if self.messages.fatal.is_some() {
            self.settle()?;
        }
        self.end_traced_call();
        self.flush_trace(1);
        self.messages.trace = None;
        let (elapsed_ns, unreceived) = (clock_ns() - self.started_ns, self.messages.strays.take());
        let summary = Summary {
            elapsed_ns,
            waited_ns: self.waited_ns,
            unreceived,
            ..self.fabric.summary()
        };
        self.end(Error::new(
            ErrorKind::Finalized,
            "this rank has already left its job",
        ));
        self.link
            .leave(summary)
            .map_err(|error| Error::new(ErrorKind::Aborted, error.to_string()))
    }

    /// Ends the job because the program has failed. `words` read on from "rank 3 on node7". When this returns, nothing
    /// touches lent memory any more.
    pub fn abort(&mut self, words: String, status: i32) {
        if self.ended.is_none() {
            self.flush_trace(1);
            let error = Error::new(
                ErrorKind::Aborted,
                format!("the job has ended: rank {}{words}", self.place().0),
            );
            self.link.fail(
                Failure {
                    message: words,
                    is_echo: false,
                },
                status,
            );
            self.end(error);
        }
    }

    /// Ends the job for a reason that the engine has found itself.
    #[cold]
    pub(crate) fn give_up(&mut self, kind: ErrorKind, words: String, is_echo: bool) -> Error {
        self.flush_trace(1);
        self.link.give_up(Failure {
            message: format!(": {words}"),
            is_echo,
        });
        self.end(Error::new(kind, words))
    }

    #[cold]
    pub(crate) fn fault(&mut self, fault: Fault) -> Error {
        let towards =
            |peer: usize| format!("cannot reach rank {peer} on {}: ", self.fabric.host(peer));
        let words = fault.peer().map(towards).unwrap_or_default() + fault.message();
        self.give_up(ErrorKind::Transport, words, fault.peer().is_some())
    }

    /// Somebody else has ended the job.
    #[cold]
    pub(crate) fn stopped(&mut self, reason: io::Error) -> Error {
        self.end(Error::new(
            ErrorKind::Aborted,
            format!("the job has ended: {reason}"),
        ))
    }

    /// Every error after which an operation may still be under way comes through here.
    fn end(&mut self, error: Error) -> Error {
        self.fabric.fence();
        self.is_unusual = true;
        self.ended.get_or_insert(error).clone()
    }

    /// Fails if the job has ended. Then no request may be used any more.
    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        self.ended
            .as_ref()
            .map_or(Ok(()), |error| Err(error.clone()))
    }
}
