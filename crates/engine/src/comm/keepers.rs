//! Which ranks hold each partial result of a long reduction.
//!
//! When the values of two subtrees are combined, mostly both keep half of the result. But with 7 ranks a node, ranks 6
//! and 7 lie on different nodes, and ranks 0 to 5 lie with rank 6. If rank 6 keeps all of r6 + r7, the rest of the sum of
//! ranks 0 to 7 needs no network.

/// Which of a subtree's two halves keep its value.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Keeper {
    Both,
    Left,
    Right,
}

pub struct Keepers {
    ranks: usize,
    /// As a binary heap: the whole tree is at 1, and the halves of i are at 2i and 2i + 1.
    table: Vec<Keeper>,
}

impl Keepers {
    /// For ranks whose nodes make no difference.
    pub fn even(ranks: usize) -> Self {
        Self {
            ranks,
            table: Vec::new(),
        }
    }

    /// The arguments are those of a `Group`.
    pub fn new(node_of: &[u32], node_starts: &[usize]) -> Self {
        let ranks = node_of.len();
        let leaves = ranks.next_power_of_two();
        let mut table = vec![Keeper::Both; leaves];
        // The node that holds all of a subtree's value, if one does.
        let mut homes = vec![None; 2 * leaves];
        for (home, &node) in homes[leaves..].iter_mut().zip(node_of) {
            *home = Some(node as usize);
        }
        for index in (1..leaves).rev() {
            let width = leaves >> index.ilog2();
            let is_whole = |index: usize| (index + 1) * width - leaves <= ranks;
            let halves = |index: usize| [homes[2 * index], homes[2 * index + 1]];
            // The home that a subtree has without any choice: both its halves have the same, or the left keeps all.
            let natural_home = |index: usize| {
                let [left, right] = halves(index);
                left.filter(|_| left == right || !is_whole(index))
            };
            // This subtree and its sibling may have half as many ranks again as the node that keeps them. A node that kept
            // more would have that much more to send later.
            let has_room =
                |&node: &usize| 4 * width <= 3 * (node_starts[node + 1] - node_starts[node]);
            let siblings_home = Some(index ^ 1)
                .filter(|_| index > 1 && is_whole(index))
                .and_then(natural_home)
                .filter(has_room);
            (table[index], homes[index]) = match (natural_home(index), siblings_home) {
                (None, home @ Some(_)) if halves(index)[0] == home => (Keeper::Left, home),
                (None, home @ Some(_)) if halves(index)[1] == home => (Keeper::Right, home),
                (home, _) => (Keeper::Both, home),
            };
        }
        Self { ranks, table }
    }

    /// For the subtree from rank `start`, whose halves are `distance` wide.
    #[inline]
    pub fn of(&self, start: usize, distance: usize) -> Keeper {
        // A right half that lacks ranks would have more work than the left.
        if start + 2 * distance > self.ranks {
            return Keeper::Left;
        }
        let index = (self.table.len() + start) >> (2 * distance).ilog2();
        self.table.get(index).copied().unwrap_or(Keeper::Both)
    }
}
