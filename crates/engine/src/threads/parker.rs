//! Parks one thread. `std::thread::park` would take wake-ups that the program means for itself.

use std::sync::PoisonError;
use std::time::Duration;

use super::sync::{Condvar, Mutex};

#[derive(Default)]
pub struct Parker {
    is_woken: Mutex<bool>,
    changed: Condvar,
}

impl Parker {
    /// Returns when the thread is woken or `time` has passed, and says whether it was woken. An earlier wake-up counts.
    pub fn park(&self, time: Option<Duration>) -> bool {
        let mut is_woken = self.is_woken.lock().unwrap_or_else(PoisonError::into_inner);
        while !*is_woken {
            let Some(time) = time else {
                let waited = self.changed.wait(is_woken);
                is_woken = waited.unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let waited = self.changed.wait_timeout(is_woken, time);
            is_woken = waited.unwrap_or_else(PoisonError::into_inner).0;
            break;
        }
        std::mem::take(&mut is_woken)
    }

    pub fn wake(&self) {
        *self.is_woken.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_one();
    }
}
