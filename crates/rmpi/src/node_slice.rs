//! A table of which each node has one copy.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use rmpi_engine::Mapping;

use crate::op::Max;
use crate::{Access, Comm, Error, ErrorKind, Pod, Result};

/// A slice that the ranks of a node share, and that nothing changes. [`Comm::broadcast_per_node`] makes one.
///
/// It needs no calls, so any thread may use it, even after the job. Its memory is freed when the node's last clone is dropped.
#[derive(Clone)]
pub struct NodeSlice<T> {
    mapping: Arc<Mapping>,
    len: usize,
    items: PhantomData<[T]>,
}

/// A node's shared memory starts on a page.
pub(crate) const fn check_alignment<T>() {
    assert!(
        align_of::<T>() <= 4096,
        "an element in shared memory may be aligned to at most 4096 bytes"
    );
}

impl<A: Access> Comm<A> {
    /// Gives all ranks a table, of which each node holds one copy. The root calls `fill` on its node's, which has `len`
    /// zeros. The other ranks' `len` and `fill` do not count. Collective. If `fill` fails, all ranks do.
    ///
    /// ```
    /// rmpi::local(4, |world| {
    ///     let squares = world.broadcast_per_node(0, 1000, |table: &mut [usize]| {
    ///         table.iter_mut().zip(0..).for_each(|(square, root)| *square = root * root);
    ///         Ok(())
    ///     })?;
    ///     assert_eq!(squares[12], 144);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rmpi::Error>(())
    /// ```
    #[track_caller]
    pub fn broadcast_per_node<T: Pod>(
        &self,
        root: usize,
        len: usize,
        fill: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<NodeSlice<T>> {
        const { check_alignment::<T>() };
        let len = self.agree_on_table::<T>(root, len)?;
        let bytes = len.saturating_mul(size_of::<T>());
        let mapping = self.collective_call("broadcast_per_node", |engine, comm| {
            engine.share_memory(comm, bytes)
        })?;
        let table = NodeSlice {
            mapping: mapping.into(),
            len,
            items: PhantomData,
        };
        let neighbours = self.inner.neighbours();
        let writer = if neighbours.binary_search(&root).is_ok() {
            root
        } else {
            neighbours[0]
        };
        let items = match self.rank() == writer {
            // SAFETY: all ranks agree on the root, so a node has one writer. No rank reads the table before the barrier below.
            true => unsafe { &mut *table.items() },
            false => &mut [],
        };

        // No call that `fill` makes can then be taken for one of those below.
        let own = self.duplicate()?;
        let filled = if self.rank() == root {
            fill(items)
        } else {
            Ok(())
        };
        let mut failure = filled.as_ref().err().map(Error::to_string);
        own.broadcast_value(root, &mut failure)?;
        filled?;
        if let Some(cause) = failure {
            let message =
                format!("broadcast_per_node: rank {root} could not fill the table: {cause}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if neighbours.len() < self.size() {
            let writers = own.split(
                u32::from(self.rank() == writer),
                usize::from(self.rank() != root),
            )?;
            if self.rank() == writer {
                writers.broadcast(0, items)?;
            }
        }
        own.barrier().map(|()| table)
    }

    /// Gives the root's `len`, once it is certain that all ranks have passed the same root and type.
    #[track_caller]
    fn agree_on_table<T: Pod>(&self, root: usize, len: usize) -> Result<usize> {
        self.broadcast(root, &mut bytemuck::zeroed_vec::<T>(1))?;
        // A broadcast may return before its mismatch is found.
        let own_len = if self.rank() == root { len } else { 0 };
        let [len, highest, not_lowest] = self.allreduce_one([own_len, root, !root], Max)?;
        if highest != !not_lowest {
            let message = format!(
                "broadcast_per_node: some ranks passed root {}, and some {highest}",
                !not_lowest
            );
            return Err(Error::new(ErrorKind::CollectiveMismatch, message));
        }
        Ok(len)
    }
}

impl<T> NodeSlice<T> {
    fn items(&self) -> *mut [T] {
        // SAFETY: only the address is taken.
        let start = unsafe { self.mapping.bytes() }.as_ptr();
        std::ptr::slice_from_raw_parts_mut(start.cast(), self.len)
    }
}

impl<T: Pod> Deref for NodeSlice<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping has so many aligned items, and their writer had finished before any rank got the table.
        unsafe { &*self.items() }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for NodeSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
