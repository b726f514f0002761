//! What `rmpi-survey` needs to try links that may be dead. None of it is part of the public API.

use serde::{Serialize, de::DeserializeOwned};

use crate::access::Enter;
use crate::{Comm, Error, Result, value};

/// A world with transports of its own. If they fail, its calls do, and the job goes on.
pub struct Trial(pub Comm);

impl Drop for Trial {
    fn drop(&mut self) {
        self.0.abort(String::new(), 0);
    }
}

/// All ranks of the job must make these calls.
#[doc(hidden)]
impl Comm {
    pub fn start_trial(&self) -> Result<Trial> {
        let rank = self.access.rank().start_trial();
        Comm::world(rank.map_err(Error::from_engine)?).map(Trial)
    }

    /// An `allgather_value` that goes through the launcher, and so needs none of the links between ranks.
    pub fn exchange_value<V: Serialize + DeserializeOwned>(&self, mine: &V) -> Result<Vec<V>> {
        const NAME: &str = "exchange_value";
        let mine = value::encode(mine, format_args!("{NAME}"))?;
        let all = self.call(NAME, |engine, _| engine.exchange(mine))?;
        let decode = |bytes: &Vec<u8>| value::decode(bytes, format_args!("{NAME}"));
        all.iter().map(decode).collect()
    }
}
