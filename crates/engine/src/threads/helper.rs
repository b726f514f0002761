//! The progress thread of `RMPI_PROGRESS=thread` and of futures: it moves operations along while no other thread does.
//!
//! It looks in after growing pauses, which costs the program's calls nothing. Only when nothing has moved for a while does
//! it keep the engine, and sleep until a message comes or another thread wants that.

use std::ffi::c_int;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;

use rmpi_control::system;
use rmpi_transport::spawn_without_signals;

use super::{Held, Hub};
use crate::diagnose::Awaited;
use crate::engine::{Call, Engine};
use crate::error::{Error, ErrorKind, Result};
use crate::tuning::{MAX_ROUNDS, THREAD_PAUSES};

/// C's `fenv_t`, with room for that of any processor. A sum must have the same bits on every thread, and so needs the
/// program's rounding mode on the helper too.
#[derive(Default)]
#[repr(C)]
pub struct FloatMode([u64; 8]);

unsafe extern "C" {
    safe fn fegetenv(mode: &mut FloatMode) -> c_int;
    fn fesetenv(mode: &FloatMode) -> c_int;
    /// Stores the mode, and turns traps off.
    safe fn feholdexcept(mode: &mut FloatMode) -> c_int;
}

impl FloatMode {
    pub fn current() -> Self {
        let mut mode = Self::default();
        fegetenv(&mut mode);
        mode
    }

    /// Without traps: the helper blocks their signal, which would then kill the process.
    fn adopt(&self) {
        // SAFETY: `fegetenv` has filled it.
        unsafe { fesetenv(self) };
        feholdexcept(&mut Self::default());
    }
}

impl Engine {
    /// Starts the helper, unless it is running.
    pub(crate) fn start_helper(&mut self) -> Result<()> {
        if self.threads.float_mode.is_some() {
            return Ok(());
        }
        let hub = self.hub()?;
        spawn_without_signals("rmpi-helper", move || help(&hub)).map_err(|error| {
            Error::new(
                ErrorKind::Startup,
                format!(
                    "cannot start the progress thread: {}",
                    system::explain(&error)
                ),
            )
        })?;
        self.threads.float_mode = Some(FloatMode::current());
        Ok(())
    }

    /// One turn of the helper.
    fn help(&mut self, hub: &Hub, may_sleep: bool) -> Result<()> {
        if let Some(mode) = &self.threads.float_mode {
            mode.adopt();
        }
        if may_sleep {
            self.call = Call {
                name: "await",
                site: None,
            };
            self.sleep(Awaited::Requests(self.watchers.awaited().as_slice()))?;
        }
        for _ in 0..MAX_ROUNDS {
            if hub.baton.is_wanted() || !self.core.notified.is_empty() || !self.spin()? {
                break;
            }
        }
        Ok(())
    }
}

fn help(hub: &Arc<Hub>) {
    let (shortest, longest) = THREAD_PAUSES.into_inner();
    let mut pause = shortest;
    let mut seen = 0;
    while let Some(engine) = hub.baton.take_to_help(longest) {
        let mut held = Held::new(hub, engine);
        let engine = held.engine();
        let may_sleep = pause == longest && engine.events() == seen;
        engine.core.is_on_helper = true;
        // An error has ended the job, and the program's next call returns it.
        if panic::catch_unwind(AssertUnwindSafe(|| engine.help(hub, may_sleep))).is_err() {
            engine.give_up(Error::new(
                ErrorKind::Aborted,
                "rmpi's progress thread has panicked",
            ));
        }
        let has_moved = std::mem::replace(&mut seen, engine.events()) != seen;
        pause = if has_moved {
            shortest
        } else {
            longest.min(2 * pause)
        };
        drop(held);
        thread::sleep(pause);
    }
}
