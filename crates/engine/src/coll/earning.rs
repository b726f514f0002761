//! How a communicator earns its [shared areas](super::areas): by many calls, or by a long one.

use super::{Parts, Steps, bruck};
use crate::comm::Standing;
use crate::error::Result;
use crate::tuning::{AREA_CALLS, AREA_RETRY_FACTOR};

/// The id of the communicator's areas, if it has any or earns them with a call that counts as `merit` short ones. Asking for
/// them makes every rank wait for all, so it is left to a call that `may_ask`.
#[inline]
pub fn areas(steps: &mut Steps, merit: usize, may_ask: bool) -> Result<Option<usize>> {
    match steps.comm.standing() {
        Standing::Has(set) => Ok(Some(set)),
        // Every rank counts alike, and so all ask in the same call.
        Standing::Needs(calls) => match calls.saturating_sub(merit) {
            0 if may_ask => ask(steps),
            calls => {
                steps.comm.set_standing(Standing::Needs(calls));
                Ok(None)
            }
        },
    }
}

#[cold]
fn ask(steps: &mut Steps) -> Result<Option<usize>> {
    const NONE: u8 = u8::MAX;
    let comm = steps.comm;
    let core = steps.core_mut();
    let own = core.areas.claim(&core.router, comm).unwrap_or(NONE);
    let line = steps.scratch(comm.size());
    line.write(comm.rank(), own);
    bruck::allgather(steps, line.into(), &Parts::Even(1))?;
    steps.wait()?;
    let claim = |rank: usize| Some(line.span().read::<u8>(rank)).filter(|&it| it != NONE);
    let claims: Vec<_> = (0..comm.size()).map(claim).collect();
    let core = steps.core_mut();
    let set = core.areas.add(&core.router, comm, &claims);
    comm.set_standing(set.map_or(
        Standing::Needs(AREA_RETRY_FACTOR * AREA_CALLS),
        Standing::Has,
    ));
    Ok(set)
}
