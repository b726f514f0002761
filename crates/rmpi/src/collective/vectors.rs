//! Collectives on vectors whose lengths only their senders know. Each first passes the lengths, and then the items.

use rmpi_engine::Blocking;

use super::calls::{self, Body, Call, Operands};
use crate::op::Unused;
use crate::{Access, Comm, Error, ErrorKind, Pod, Result};

impl<A: Access> Comm<A> {
    /// Replaces every other rank's `items` with the root's, however many those are.
    #[track_caller]
    pub fn broadcast_vec<T: Pod>(&self, root: usize, items: &mut Vec<T>) -> Result<()> {
        const NAME: &str = "broadcast_vec";
        let _turn = self.take_turn(NAME)?;
        let mut len = [items.len()];
        self.step(NAME, None, &mut len, calls::broadcast(root))?;
        items.resize(len[0], T::zeroed());
        self.step(NAME, None, items, calls::broadcast(root))
    }

    /// Gives every rank every rank's items, in rank order.
    #[track_caller]
    pub fn allgather_vec<T: Pod>(&self, mine: &[T]) -> Result<Vec<Vec<T>>> {
        const NAME: &str = "allgather_vec";
        let _turn = self.take_turn(NAME)?;
        let mut counts = vec![0; self.size()];
        self.step(
            NAME,
            Some(&[mine.len()]),
            &mut counts,
            calls::allgather(None),
        )?;
        let mut all = bytemuck::zeroed_vec(counts.iter().sum());
        self.step(NAME, Some(mine), &mut all, calls::allgather(Some(&counts)))?;
        Ok(cut(&all, &counts))
    }

    /// Sends each rank its own of `parts`, and gives the part that each rank has for this one.
    ///
    /// ```
    /// rmpi::local(2, |world| {
    ///     let got = world.alltoall_vec(&[vec![world.rank(); 2], vec![]])?;
    ///     assert_eq!(got.concat(), if world.rank() == 0 { vec![0, 0, 1, 1] } else { vec![] });
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn alltoall_vec<T: Pod>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        const NAME: &str = "alltoall_vec";
        if parts.len() != self.size() {
            let message = format!(
                "{NAME}: there are {} parts, but must be {}",
                parts.len(),
                self.size()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let parts: Vec<&[T]> = parts.iter().map(AsRef::as_ref).collect();
        let sent: Vec<usize> = parts.iter().map(|part| part.len()).collect();
        let _turn = self.take_turn(NAME)?;
        let mut counts = vec![0; self.size()];
        self.step(NAME, Some(&sent), &mut counts, calls::alltoall())?;
        let mut all = bytemuck::zeroed_vec(counts.iter().sum());
        self.step(
            NAME,
            Some(&parts.concat()),
            &mut all,
            calls::alltoallv(&sent, &counts),
        )?;
        Ok(cut(&all, &counts))
    }

    /// One of the two calls. The caller has the communicator's turn.
    #[track_caller]
    fn step<T: Pod>(
        &self,
        name: &'static str,
        input: Option<&[T]>,
        output: &mut [T],
        call: Call<Blocking, impl Body<Blocking>>,
    ) -> Result<()> {
        // SAFETY: the borrows outlast the call.
        let operands = unsafe { Operands::new(input, output, Unused::reducer()) };
        self.call(name, |engine, comm| call.0(engine, comm, operands))
    }
}

fn cut<T: Pod>(mut all: &[T], counts: &[usize]) -> Vec<Vec<T>> {
    let next = |&count: &usize| all.split_off(..count).unwrap_or_default().to_vec();
    counts.iter().map(next).collect()
}
