//! The two ways to become a rank.

use std::fmt::Display;
use std::io::Write;
use std::panic::{self, AssertUnwindSafe, Location};
use std::thread;
use std::time::Duration;

use rmpi_engine::supervisor::{Ending, Supervisor};
use rmpi_engine::{Bootstrap, Call, Rank, Settings, panic_message};

use crate::{Comm, Error, ErrorKind, Result};

const MAX_LOCAL_RANKS: usize = 4096;
/// What a program's main thread usually has.
const STACK_BYTES: usize = 8 << 20;

/// Joins the job that this process was started in, and runs `body` as its rank. With no launcher, that is rank 0 of 1.
///
/// When `body` returns `Ok`, this waits until every rank's has. An `Err` or a panic ends the whole job, is named by
/// the launcher as the cause, and is passed on to the caller. A process can call this once.
///
/// ```
/// fn main() -> rmpi::Result<()> {
///     rmpi::run(|world| {
///         println!("rank {} of {}", world.rank(), world.size());
///         Ok(())
///     })
/// }
/// ```
#[track_caller]
pub fn run<R, E: From<Error> + Display>(body: impl FnOnce(&Comm) -> Result<R, E>) -> Result<R, E> {
    as_rank(
        Rank::join().map_err(Error::from_engine)?,
        Location::caller(),
        body,
    )
}

fn as_rank<R, E: From<Error> + Display>(
    rank: Rank,
    site: &'static Location,
    body: impl FnOnce(&Comm) -> Result<R, E>,
) -> Result<R, E> {
    let world = Comm::world(rank.clone())?;
    match panic::catch_unwind(AssertUnwindSafe(|| body(&world))) {
        // A forked child has no part in the job.
        Ok(Ok(value)) if rank.is_in_child() => Ok(value),
        Ok(Ok(value)) => {
            let (name, site) = ("finalize", Some(site));
            world.serve(Call { name, site }, |engine, _| engine.finalize(|_| ()))?;
            Ok(value)
        }
        Ok(Err(error)) => {
            world.abort(format!(" returned an error: {error:#}"), 1);
            Err(error)
        }
        Err(payload) => {
            world.abort(format!(" panicked: {}", panic_message(&*payload)), 101);
            panic::resume_unwind(payload)
        }
    }
}

/// Runs `body` on `ranks` threads of this process, and returns each one's result in rank order.
///
/// It is for tests, which may call it any number of times, and at once. If a rank fails, the others' calls fail too,
/// and this returns the first error or resumes the first panic. A deadlock is an error.
///
/// ```
/// let error = rmpi::local(2, |world| world.recv(1 - world.rank(), rmpi::Tag(7), &mut [0u8])).unwrap_err();
/// assert_eq!(error.kind(), rmpi::ErrorKind::Deadlock);
/// assert!(error.to_string().contains("recv from rank 1, tag 7"));
/// ```
#[track_caller]
pub fn local<R: Send>(ranks: usize, body: impl Fn(&Comm) -> Result<R> + Sync) -> Result<Vec<R>> {
    try_local(ranks, body)
}

/// A [`local`] with a time limit, for ranks that poll or share a communicator: their deadlock cannot be proved.
///
/// Once `limit` has passed, every rank's calls fail, and this returns [`ErrorKind::TimedOut`] with what each rank was
/// doing. A thread cannot be killed, so it still waits for a rank that never calls rmpi again.
///
/// ```
/// use std::time::Duration;
///
/// let error = rmpi::local_within(Duration::from_millis(50), 2, |world| {
///     while world.try_probe(1 - world.rank(), rmpi::Tag(7))?.is_none() {}
///     Ok(())
/// });
/// assert_eq!(error.unwrap_err().kind(), rmpi::ErrorKind::TimedOut);
/// ```
#[track_caller]
pub fn local_within<R: Send>(
    limit: Duration,
    ranks: usize,
    body: impl Fn(&Comm) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    run_threads(Some(limit), ranks, body)
}

/// A [`local`] whose body has an error type of its own, such as `anyhow::Error`.
#[track_caller]
pub fn try_local<R: Send, E: From<Error> + Display + Send>(
    ranks: usize,
    body: impl Fn(&Comm) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    run_threads(None, ranks, body)
}

#[track_caller]
fn run_threads<R: Send, E: From<Error> + Display + Send>(
    limit: Option<Duration>,
    ranks: usize,
    body: impl Fn(&Comm) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    if !(1..=MAX_LOCAL_RANKS).contains(&ranks) {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("local: ask for 1 to {MAX_LOCAL_RANKS} ranks, not {ranks}"),
        )
        .into());
    }
    let failed_for = |error: &dyn Display| {
        Error::new(
            ErrorKind::Startup,
            format!(
                "local: cannot run {ranks} ranks: {error}\n  Each takes a thread and six descriptors: see `ulimit -n` and `ulimit -u`."
            ),
        )
    };
    let failed = |error: std::io::Error| failed_for(&error);
    let site = Location::caller();
    let body = &body;
    let rank = move |bootstrap: Bootstrap| {
        let settings = Settings::from_environment().map(|settings| Settings {
            transports: None,
            ..settings
        });
        // With good settings, a rank can only lack the descriptors or the memory that it opens as it starts.
        let has_settings = settings.is_ok();
        let rank = Rank::start(bootstrap, settings).map_err(|error| match error.kind() {
            ErrorKind::Startup if has_settings => failed_for(&error.message()),
            _ => Error::from_engine(error),
        })?;
        as_rank(rank, site, body)
    };
    thread::scope(|scope| {
        let (supervisor, bootstraps) = Supervisor::new(ranks).map_err(failed)?;
        let spawn = |(index, bootstrap): (usize, Bootstrap)| {
            thread::Builder::new()
                .name(format!("rank {index}"))
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, move || rank(bootstrap))
        };
        let threads: Vec<_> = bootstraps
            .into_iter()
            .enumerate()
            .map(spawn)
            .collect::<Result<_, _>>()
            .map_err(failed)?;
        let ending = supervisor.run(limit);
        let mut outcomes: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        match ending.map_err(failed)? {
            Ending::Finished(None) => {}
            Ending::Finished(Some(warning)) => {
                drop(writeln!(std::io::stderr(), "rmpi: warning: {warning}"))
            }
            Ending::Failed(first) => outcomes.swap(0, first),
            Ending::TimedOut(report) => return Err(Error::new(ErrorKind::TimedOut, report).into()),
            Ending::Deadlock(deadlock) => {
                return Err(Error::from_engine(deadlock.into()).into());
            }
        }
        outcomes
            .into_iter()
            .map(|outcome| outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)))
            .collect()
    })
}
