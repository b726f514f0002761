//! Decides which login comes next, so that neither this machine nor a jump host gets too many at once.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

/// How often a dropped login is tried again.
const MAX_RETRIES: u32 = 5;
/// The pause before the first retry. Each later one is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// Nodes are known by their indices.
pub struct Pacing {
    limit: usize,
    /// Each node that has yet to log in, and the earliest time for that.
    waiting: VecDeque<(usize, Instant)>,
    /// Each login under way, and the limit as it began.
    under_way: HashMap<usize, usize>,
    retries: HashMap<usize, u32>,
}

impl Pacing {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            waiting: VecDeque::new(),
            under_way: HashMap::new(),
            retries: HashMap::new(),
        }
    }

    pub fn add(&mut self, nodes: impl IntoIterator<Item = usize>) {
        let now = Instant::now();
        self.waiting
            .extend(nodes.into_iter().map(|node| (node, now)));
    }

    /// When [`Self::next`] will have a node, unless it waits for a login to end.
    pub fn due(&self) -> Option<Instant> {
        let &(_, at) = self.waiting.front()?;
        (self.under_way.len() < self.limit).then_some(at)
    }

    /// A node to log in to now.
    pub fn next(&mut self) -> Option<usize> {
        self.due().filter(|&at| at <= Instant::now())?;
        let (node, _) = self.waiting.pop_front()?;
        self.under_way.insert(node, self.limit);
        Some(node)
    }

    /// Notes that a login has succeeded, or failed for good.
    pub fn end(&mut self, node: usize) {
        self.under_way.remove(&node);
    }

    /// Notes that a server has dropped a login, and says whether it will be tried again.
    pub fn retry(&mut self, node: usize) -> bool {
        // All logins that began under one limit halve it once between them.
        if let Some(limit_then) = self.under_way.remove(&node) {
            self.limit = self.limit.min(limit_then.div_ceil(2));
        }
        let retries = self.retries.entry(node).or_default();
        if *retries == MAX_RETRIES {
            return false;
        }
        self.waiting
            .push_back((node, Instant::now() + FIRST_PAUSE * (1 << *retries)));
        *retries += 1;
        true
    }
}
