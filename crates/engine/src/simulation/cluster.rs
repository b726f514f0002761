//! Runs one collective at a time on a simulated cluster of any shape: for its result, its traffic and its time.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::settings::Settings;
use rmpi_transport::sim::{ClusterCosts, LinkCosts, Model, Simulation, Traffic};
use rmpi_transport::{RawSpan, RawSpanMut};

use crate::coll::{
    Parts, Signature, Steps, allgather, allreduce, alltoall, barrier, broadcast, gather, reduce,
    scatter,
};
use crate::comm::{Communicator, Group};
use crate::core::{Core, Duty};
use crate::envelope::Collective::{self, *};
use crate::error::Result;
use crate::reduction::{Operation, Reducer};

/// Shared memory, and InfiniBand at 100 Gb/s.
const COSTS: ClusterCosts = ClusterCosts {
    within: LinkCosts {
        latency: Duration::from_nanos(250),
        overhead: Duration::from_nanos(50),
        bytes_per_us: 12_000,
    },
    between: LinkCosts {
        latency: Duration::from_nanos(1200),
        overhead: Duration::from_nanos(100),
        bytes_per_us: 12_000,
    },
};

struct Cluster {
    network: Simulation,
    ranks: Vec<(Core, Arc<Communicator>)>,
}

/// `bytes` are a reduction's or a broadcast's whole data, and otherwise one rank's part.
#[derive(Clone, Copy, Debug)]
struct Call {
    collective: Collective,
    root: usize,
    bytes: usize,
    is_blocking: bool,
}

impl Call {
    fn new(collective: Collective, bytes: usize) -> Self {
        Self {
            collective,
            root: 0,
            bytes,
            is_blocking: true,
        }
    }

    /// Both buffers have room for a part of every rank.
    fn take(self, steps: &mut Steps, input: RawSpan, out: RawSpanMut) -> Result<()> {
        let Self { root, bytes, .. } = self;
        let parts = &Parts::Even(bytes);
        let (mine, result) = (input.first(bytes), out.part(0..bytes));
        steps.is_blocking = self.is_blocking;
        match self.collective {
            Barrier => barrier::barrier(steps),
            Broadcast => {
                steps.copy(result, mine)?;
                broadcast::broadcast(steps, root, result)
            }
            Reduce => reduce::reduce(steps, root, mine, result),
            Allreduce => allreduce::allreduce(steps, mine, result),
            Gather => gather::gather(steps, root, mine, out, parts),
            Scatter => scatter::scatter(steps, root, input, parts, result),
            Allgather => allgather::allgather(steps, mine, out, parts),
            _ => alltoall::alltoall(steps, (input, parts), (out, parts)),
        }
    }

    fn buffer_bytes(self, ranks: usize) -> usize {
        match self.collective {
            Barrier | Broadcast | Reduce | Allreduce => self.bytes,
            _ => self.bytes * ranks,
        }
    }
}

impl Cluster {
    fn new(node_of: &[u32], sync_sends: bool) -> Self {
        let (network, routers) = Simulation::new(0, Model::timed(COSTS), node_of);
        let settings = Settings {
            sync_sends,
            ..Settings::default()
        };
        let members: Arc<[u32]> = (0..node_of.len() as u32).collect();
        let rank = |router: rmpi_transport::Router| {
            let group = Group::new(members.clone(), router.topology());
            let mut core = Core::new(router, &settings, None);
            let world = core.p2p.contexts.open(0, group.into());
            (core, world)
        };
        Self {
            network,
            ranks: routers.into_iter().map(rank).collect(),
        }
    }

    fn by_slot(nodes: usize, ranks_per_node: usize) -> Self {
        let ranks = 0..nodes * ranks_per_node;
        Self::new(
            &ranks
                .map(|rank| (rank / ranks_per_node) as u32)
                .collect::<Vec<_>>(),
            false,
        )
    }

    /// Returns how long the call takes its slowest rank, and what crosses between nodes.
    fn run(&mut self, call: Call, buffers: &[(RawSpan, RawSpanMut)]) -> (Duration, Traffic) {
        let start = self.network.now();
        let sum = Reducer::built_in::<f64>(Operation::Sum);
        let signature = Signature::reducing(call.collective, call.root, call.bytes, sum);
        let mut requests = Vec::new();
        for ((core, world), &(input, out)) in self.ranks.iter_mut().zip(buffers) {
            let request = core.schedule(world, signature, |steps| call.take(steps, input, out));
            requests.push(request.unwrap());
        }
        while let Some(rank) = self.network.next_with_news() {
            while self.ranks[rank].0.progress(Duty::All).unwrap() {}
        }
        for ((core, _), request) in self.ranks.iter_mut().zip(requests) {
            assert!(core.is_done(request), "{call:?} is stuck");
            core.collect(request).unwrap();
            core.spare_workspace = Default::default();
        }
        (self.network.now() - start, self.network.take_traffic())
    }

    /// The ranks all use the same two buffers, so the data means nothing.
    fn measure(&mut self, call: Call) -> (Duration, Traffic) {
        let [mut input, mut out] = [(); 2].map(|()| vec![0u8; call.buffer_bytes(self.ranks.len())]);
        // SAFETY: the vectors are left alone until the call is over.
        let buffers = unsafe { (RawSpanMut::of(&mut input).span(), RawSpanMut::of(&mut out)) };
        self.run(call, &vec![buffers; self.ranks.len()])
    }
}

/// The promised tree.
fn sum(terms: &[f64]) -> f64 {
    match terms.split_at(terms.len().next_power_of_two() / 2) {
        ([], only) => only[0],
        (left, right) => sum(left) + sum(right),
    }
}

/// What `rank` must have at the start of its output, if anything.
fn expected(call: Call, inputs: &[Vec<f64>], sums: &[f64], rank: usize) -> Vec<f64> {
    let len = call.bytes / 8;
    let part = |from: usize, index: usize| inputs[from][index * len..][..len].to_vec();
    let from_all = |index: usize| {
        (0..inputs.len())
            .flat_map(|from| part(from, index))
            .collect()
    };
    match call.collective {
        Reduce | Gather if rank != call.root => Vec::new(),
        Barrier => Vec::new(),
        Broadcast => part(call.root, 0),
        Reduce | Allreduce => sums.to_vec(),
        Scatter => part(call.root, rank),
        Gather | Allgather => from_all(0),
        _ => from_all(rank),
    }
}

/// By slot with even or uneven nodes, by node, or in any order.
fn random_placement(random: &mut Rng) -> Vec<u32> {
    let nodes = random.u32(1..10);
    let usual = random.usize(1..10);
    let is_even = random.bool();
    let mut slots = |node| vec![node; if is_even { usual } else { random.usize(1..10) }];
    let mut node_of: Vec<u32> = (0..nodes).flat_map(&mut slots).collect();
    match random.u8(..5) {
        0 => (0..)
            .zip(&mut node_of)
            .for_each(|(rank, node)| *node = rank % nodes),
        1 => random.shuffle(&mut node_of),
        _ => {}
    }
    node_of
}

#[test]
fn every_placement_gives_the_right_data_and_the_same_bits() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let node_of = random_placement(random);
        let ranks = node_of.len();
        let mut cluster = Cluster::new(&node_of, random.u8(..4) == 0);
        for collective in [
            Barrier, Broadcast, Reduce, Allreduce, Gather, Scatter, Allgather, Alltoall,
        ] {
            let longest = match collective {
                Broadcast | Reduce | Allreduce => [3, 2000, 20_000][random.usize(..3)],
                _ => [3, 30, 30_000 / ranks][random.usize(..3)],
            };
            let call = Call {
                root: random.usize(..ranks),
                is_blocking: random.u8(..4) > 0,
                ..Call::new(collective, 8 * random.usize(..longest))
            };
            let len = call.buffer_bytes(ranks) / 8;
            let mut numbers = |_| (0..len).map(|_| random.f64() - 0.5).collect();
            let mut inputs: Vec<Vec<f64>> = (0..ranks).map(&mut numbers).collect();
            let mut outs = vec![vec![0.0; len]; ranks];
            // SAFETY: the vectors are left alone until the call is over.
            let lend = |(input, out): (&mut Vec<f64>, &mut Vec<f64>)| unsafe {
                (RawSpanMut::of(input).span(), RawSpanMut::of(out))
            };
            let buffers: Vec<_> = inputs.iter_mut().zip(&mut outs).map(lend).collect();
            cluster.run(call, &buffers);
            let column = |index: usize| inputs.iter().map(|it| it[index]).collect::<Vec<_>>();
            let sums: Vec<f64> = (0..call.bytes / 8).map(|it| sum(&column(it))).collect();
            for (rank, out) in outs.iter().enumerate() {
                assert!(
                    out.starts_with(&expected(call, &inputs, &sums, rank)),
                    "seed {seed}: rank {rank} of {node_of:?} in {call:?}"
                );
            }
        }
    }
}

#[test]
fn little_crosses_between_four_nodes_whatever_their_ranks() {
    let long_sum = Call::new(Allreduce, 1 << 20);
    let least = Cluster::by_slot(4, 8).measure(long_sum).1.bytes;
    assert_eq!(least, 6 << 20);
    for ranks_per_node in 2..=12 {
        let mut cluster = Cluster::by_slot(4, ranks_per_node);
        let messages = [Barrier, Allreduce, Allgather, Alltoall]
            .map(|it| cluster.measure(Call::new(it, 8)).1.messages);
        assert_eq!(messages, [8, 8, 9, 12], "{ranks_per_node} ranks a node");
        let bytes = cluster.measure(long_sum).1.bytes;
        assert!(bytes <= 2 * least, "{ranks_per_node} ranks a node: {bytes}");
    }
}

/// The steps in which news can reach twice as many nodes, and the bytes that some port must carry (Chan, Heimlich,
/// Purkayastha and van de Geijn, "Collective communication: theory, practice, and experience", 2007).
fn lower_bound(call: Call, nodes: usize, ranks_per_node: usize) -> Duration {
    let others = (nodes - 1) * ranks_per_node;
    let bytes = match call.collective {
        Allreduce => 2 * call.bytes * (nodes - 1) / nodes,
        Allgather => call.bytes * others,
        Alltoall => call.bytes * others * ranks_per_node,
        _ => call.bytes,
    };
    let steps = nodes.next_power_of_two().ilog2();
    COSTS.between.latency * steps + COSTS.within.latency + COSTS.between.time(bytes)
}

/// Prints the table of docs/performance.md.
#[test]
#[ignore = "takes a minute and 3 GiB; tests/run runs it"]
fn large_clusters_stay_near_the_lower_bounds() {
    let calls = [
        (Barrier, 0, 1.4),
        (Broadcast, 8, 1.2),
        (Broadcast, 1 << 20, 2.2),
        (Allreduce, 8, 1.4),
        (Allreduce, 1 << 20, 3.8),
        (Allgather, 8, 2.1),
        (Allgather, 256, 2.7),
        (Alltoall, 8, 2.1),
    ];
    let mut rows = calls.map(|(collective, bytes, _)| format!("| {collective:?} | {bytes} |"));
    for (nodes, ranks_per_node) in [(64, 64), (85, 48), (600, 7)] {
        let mut cluster = Cluster::by_slot(nodes, ranks_per_node);
        for (row, (collective, bytes, most)) in rows.iter_mut().zip(calls) {
            let call = Call::new(collective, bytes);
            let times = [
                cluster.measure(call).0,
                lower_bound(call, nodes, ranks_per_node),
            ];
            let [time, bound] = times.map(|time| time.as_secs_f64() * 1e6);
            *row += &format!(" {time:.1} / {bound:.1} = {:.2} |", time / bound);
            assert!(time <= most * bound, "{nodes} nodes: {row}");
        }
    }
    println!("{}", rows.join("\n"));
}
