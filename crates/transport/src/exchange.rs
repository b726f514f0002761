//! How ranks learn each other's addresses at start-up: [exchanges](rmpi_control::exchange) with types.

use std::marker::PhantomData;

use rmpi_control::bootstrap::{Bootstrap, Directory};
use rmpi_control::codec;
use rmpi_control::exchange::{Column, MIXED_BUILDS, RankMap};
use rmpi_control::framing::identifier;
use serde::{Serialize, de::DeserializeOwned};

use crate::fault::Fault;

/// What a rank knows after an exchange whose classes are of type `C`, and whose address records of type `R`.
pub struct Exchanged<C, R> {
    pub node_of: RankMap,
    pub classes: Column<C>,
    pub records: Records<R>,
}

impl<C, R> Exchanged<C, R> {
    /// The ranks whose class `is_wanted`.
    pub fn ranks(&self, is_wanted: impl Fn(&C) -> bool) -> impl Iterator<Item = usize> {
        let classes = self.classes.values().enumerate();
        classes.filter_map(move |(rank, class)| is_wanted(class).then_some(rank))
    }
}

/// The ranks' address records. The first use of each asks the node's agent or PMI server.
#[derive(Clone)]
pub struct Records<R>(Directory, PhantomData<fn() -> R>);

impl<R: DeserializeOwned> Records<R> {
    /// See [`Directory::try_look_up`].
    pub fn try_look_up(&self, rank: usize) -> Result<Option<R>, Fault> {
        self.0.try_look_up(rank)?.as_deref().map(decode).transpose()
    }

    /// It waits, so it is not for the engine's core.
    pub fn look_up(&self, rank: usize) -> Result<R, Fault> {
        Ok(self.look_up_all(&[rank])?.swap_remove(0))
    }

    pub fn look_up_all(&self, ranks: &[usize]) -> Result<Vec<R>, Fault> {
        let records = self.0.look_up(ranks)?;
        records.iter().map(|bytes| decode(bytes)).collect()
    }
}

/// Passes the job's next exchange. Ranks of another build may differ in every layout, so they are refused.
pub fn exchange<C, R>(
    bootstrap: &mut Bootstrap,
    class: &C,
    record: &R,
) -> Result<Exchanged<C, R>, Fault>
where
    C: Serialize + DeserializeOwned,
    R: Serialize,
{
    let below = identifier(bootstrap.identifier(), rmpi_verbs::SOURCE_HASH);
    let own = identifier(below, env!("RMPI_SOURCE_HASH")).to_le_bytes();
    let class = [&own[..], &codec::encode(class)?].concat();
    let (digest, directory) = bootstrap.exchange(class, codec::encode(record)?)?;
    let decode_class = |bytes: &Vec<u8>| decode(bytes.strip_prefix(&own).ok_or_else(mixed_builds)?);
    let distinct = digest.classes.distinct.iter().map(decode_class);
    Ok(Exchanged {
        node_of: digest.node_of,
        classes: Column {
            distinct: distinct.collect::<Result<_, _>>()?,
            index_of: digest.classes.index_of,
        },
        records: Records(directory, PhantomData),
    })
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    codec::decode(bytes).map_err(|_| mixed_builds())
}

pub fn mixed_builds() -> Fault {
    MIXED_BUILDS.to_owned().into()
}

#[cfg(test)]
mod tests {
    use std::thread;

    use rmpi_control::message::FromRank;
    use rmpi_control::supervisor::Supervisor;

    use super::*;

    #[test]
    fn ranks_of_different_builds_refuse_each_other() {
        let (supervisor, ranks) = Supervisor::new(2).unwrap();
        thread::scope(|scope| {
            for (mut rank, source_hash) in ranks.into_iter().zip(["1", "2"]) {
                scope.spawn(move || {
                    rank.add_to_identifier(source_hash);
                    let refusal = exchange(&mut rank, &(), &()).err();
                    rank.tell(&FromRank::Finished(Box::default())).unwrap();
                    assert_eq!(refusal.unwrap().message(), MIXED_BUILDS);
                });
            }
            supervisor.run(None).unwrap();
        });
    }
}
