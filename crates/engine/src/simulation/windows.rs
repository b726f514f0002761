//! Random accesses to a window, against a sequential model. A rank's program is a future that yields whenever it must wait.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::settings::Settings;
use rmpi_transport::sim::{Model, Simulation};
use rmpi_transport::{Mapping, RawSpanMut, Router};

use crate::comm::Group;
use crate::core::{Core, Duty};
use crate::layout::{Layout, RecvBuffer};
use crate::reduction::{self, Reducer};
use crate::window::{
    Access, Action, Flavor, LockKind, Need, Operation, Plan, Shape, Update, Windows,
};

/// A window has these two numbers, which all ranks raise, and then a lane that each rank has to itself.
const ATOMIC: usize = 0;
const LOCKED: usize = 1;
const FIRST_LANE: usize = 2;
const RAISES: usize = 4;

struct Job {
    network: Simulation,
    cores: Vec<RefCell<Core>>,
    memories: Vec<RawSpanMut>,
    _given: Vec<Vec<u64>>,
}

impl Job {
    /// Each rank gets window 0, of `len` numbers.
    fn new(seed: u64, node_of: &[u32], len: usize, is_mapped: bool) -> Self {
        let (network, routers) = Simulation::new(seed, Model::random(seed), node_of);
        let mut given = vec![vec![0u64; len]; node_of.len()];
        let mut mappings: Vec<Arc<Mapping>> = Vec::new();
        let open = |(router, given): (Router, &mut Vec<u64>)| {
            let group = Group::new((0..node_of.len() as u32).collect(), router.topology());
            let mut core = Core::new(router, &Settings::default(), None);
            let world = core.p2p.contexts.open(0, group.into());
            let (flavor, bytes) = match is_mapped {
                true => (Flavor::Allocated(8 * len), 8 * len),
                // SAFETY: the job keeps the vector.
                false => (Flavor::Given(unsafe { RawSpanMut::of(given) }), 0),
            };
            let (plan, node) = (
                Plan::new(&world, flavor, |_| (bytes, 8)),
                node_of[world.rank()] as usize,
            );
            if node == mappings.len() {
                mappings.push(Mapping::private(plan.bytes).unwrap().into());
            }
            let created = core.windows.open(
                &mut core.router,
                world,
                plan,
                mappings[node].clone(),
                Reducer::of_code,
            );
            (RefCell::new(core), created.memory)
        };
        let (cores, memories) = routers.into_iter().zip(&mut given).map(open).unzip();
        Self {
            network,
            cores,
            memories,
            _given: given,
        }
    }

    fn peek(&self, rank: usize, index: usize) -> u64 {
        self.memories[rank].span().read(8 * index)
    }

    /// Runs every rank's `program`, and says whether all have succeeded.
    fn run<'a, F: Future<Output = bool>>(
        &'a self,
        random: &mut Rng,
        program: impl Fn(Origin<'a>, usize) -> F,
    ) -> bool {
        let programs = self
            .cores
            .iter()
            .enumerate()
            .map(|(rank, core)| Box::pin(program(Origin(core), rank)));
        let (mut programs, mut is_right) = (programs.collect::<Vec<_>>(), true);
        while !programs.is_empty() {
            assert!(
                self.network.now() < Duration::from_secs(10),
                "the job is stuck"
            );
            self.network
                .advance(Duration::from_micros(random.u64(..20)));
            for core in self.cores.iter().filter(|_| random.bool()) {
                core.borrow_mut().progress(Duty::Messages).unwrap();
            }
            programs.retain_mut(|it| {
                let polled = it.as_mut().poll(&mut Context::from_waker(Waker::noop()));
                is_right &= polled != Poll::Ready(false);
                polled.is_pending()
            });
        }
        is_right
    }
}

struct Origin<'a>(&'a RefCell<Core>);

impl Origin<'_> {
    async fn until_done(&self, mut step: impl FnMut(&mut Windows, &mut Router) -> Option<Need>) {
        poll_fn(|_| {
            let Core {
                windows, router, ..
            } = &mut *self.0.borrow_mut();
            step(windows, router).map_or(Poll::Ready(()), |_| Poll::Pending)
        })
        .await;
    }

    async fn access(&self, rank: usize, index: usize, shape: Shape<'_>, action: Action) {
        let access = Access {
            rank,
            displacement: index as isize,
            shape,
            action,
        };
        if !self
            .0
            .borrow_mut()
            .windows
            .access_mapped(0, &access)
            .unwrap()
        {
            let mut operation = Operation::new(0, access);
            self.until_done(|windows, router| windows.issue(router, &mut operation).ok().unwrap())
                .await;
        }
    }

    async fn flush(&self, is_remote: bool) {
        self.until_done(|windows, router| windows.flush(router, 0, None, is_remote).unwrap())
            .await;
    }

    /// Raises both numbers of `rank`.
    async fn raise(&self, rank: usize) {
        let mut number = [1];
        self.access(
            rank,
            ATOMIC,
            Shape::Block,
            adding(lend(&mut number), RecvBuffer::EMPTY),
        )
        .await;
        self.until_done(|windows, _| windows.lock(0, rank, LockKind::Exclusive))
            .await;
        self.access(rank, LOCKED, Shape::Block, Action::Get(lend(&mut number)))
            .await;
        self.flush(false).await;
        number[0] += 1;
        self.access(
            rank,
            LOCKED,
            Shape::Block,
            Action::Put(lend(&mut number).readable()),
        )
        .await;
        self.flush(true).await;
        let Core {
            windows, router, ..
        } = &mut *self.0.borrow_mut();
        windows.unlock(router, 0, rank);
    }
}

fn lend(numbers: &mut [u64]) -> RecvBuffer {
    // SAFETY: each caller flushes before it uses the numbers again.
    unsafe { RawSpanMut::of(numbers) }.into()
}

fn adding(operand: RecvBuffer, result: RecvBuffer) -> Action {
    let sum = Reducer::built_in::<u64>(reduction::Operation::Sum);
    Action::Update {
        update: Update::Reduce(sum.code(), sum),
        operand: operand.readable(),
        result,
    }
}

/// Says whether each access had its effect when its flush returned, which `is_remote` or not.
fn agrees_with_the_model(seed: u64, is_remote: bool) -> bool {
    println!("seed {seed}");
    let random = &mut Rng::with_seed(seed);
    let (ranks, ranks_per_node, lane) =
        (random.usize(2..6), random.u32(1..4), 4 << random.u8(..12));
    let node_of: Vec<u32> = (0..ranks as u32)
        .map(|rank| rank / ranks_per_node)
        .collect();
    let job = &Job::new(seed, &node_of, FIRST_LANE + ranks * lane, random.bool());
    let is_right = job.run(random, |origin, me| async move {
        let random = &mut Rng::with_seed(seed << 8 | me as u64);
        let (mut model, mut is_right) = (vec![vec![0u64; lane]; ranks], true);
        for step in 0..4 * RAISES {
            let (rank, stride) = (random.usize(..ranks), random.usize(1..3));
            let count = random
                .usize(1..=lane / stride)
                .div_ceil(1 << random.u8(..6));
            let start = random.usize(..=lane - count * stride);
            let layout = Layout::block(8).unwrap().with_extent(8 * stride as isize);
            let (mut operand, mut result) = (vec![random.u64(..1 << 40); count], vec![0; count]);
            let places = model[rank][start..].iter_mut().step_by(stride).take(count);
            let kind = random.u8(..3);
            let old: Vec<u64> = places
                .map(|it| std::mem::replace(it, [operand[0], *it, *it + operand[0]][kind as usize]))
                .collect();
            let action = match kind {
                0 => Action::Put(lend(&mut operand).readable()),
                1 => Action::Get(lend(&mut result)),
                _ => adding(lend(&mut operand), lend(&mut result)),
            };
            let first = FIRST_LANE + me * lane;
            origin
                .access(rank, first + start, Shape::Elements(&layout, count), action)
                .await;
            origin.flush(is_remote).await;
            is_right &= (kind == 0 || result == old)
                && (0..lane).all(|it| job.peek(rank, first + it) == model[rank][it]);
            if step % 4 == 0 {
                origin.raise(0).await;
            }
        }
        is_right
    });
    assert_eq!(
        [ATOMIC, LOCKED].map(|it| job.peek(0, it)),
        [(ranks * RAISES) as u64; 2]
    );
    is_right
}

#[test]
fn random_accesses_agree_with_a_sequential_model() {
    assert!((0..300).all(|seed| agrees_with_the_model(seed, true)));
}

#[test]
fn the_model_notices_a_missing_flush() {
    assert!(!(0..20).all(|seed| agrees_with_the_model(seed, false)));
}

#[test]
fn a_rank_among_1024_keeps_state_only_for_the_peers_that_it_uses() {
    let node_of: Vec<u32> = (0..1024).map(|rank| rank / 4).collect();
    let job = Job::new(1, &node_of, FIRST_LANE, true);
    job.run(&mut Rng::with_seed(1), |origin, me| async move {
        origin.raise((me + 100) % 1024).await;
        true
    });
    for (rank, core) in job.cores.iter().enumerate() {
        assert_eq!(
            (job.peek(rank, LOCKED), core.borrow().windows.peers_kept(0)),
            (1, 4 + 2)
        );
    }
}
