//! Runs one collective at a time on a simulated cluster of any shape: for its result, its traffic and its time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rmpi_control::settings::Settings;
use rmpi_transport::RawSpanMut;
use rmpi_transport::sim::{CacheCosts, ClusterCosts, LinkCosts, Model, Simulation, Traffic};

use crate::coll::{
    Parts, Signature, Steps, algorithm, allgather, allreduce, alltoall, barrier, broadcast, gather,
    in_node, reduce, scatter, slices,
};
use crate::comm::{Communicator, Group, Standing};
use crate::core::{Core, Duty};
use crate::envelope::Collective::{self, *};
use crate::error::Result;
use crate::layout::{RecvBuffer, SendBuffer};
use crate::reduction::{Operation, Reducer};

/// Shared memory, and InfiniBand at 100 Gb/s.
const COSTS: ClusterCosts = ClusterCosts {
    overhead: Duration::from_nanos(50),
    between: LinkCosts {
        latency: Duration::from_nanos(1200),
        overhead: Duration::from_nanos(100),
        bytes_per_us: 12_000,
    },
    // As on a processor of chiplets. Across caches a frame then takes 280 ns, and a copy has 11 GB/s.
    caches: CacheCosts {
        cache_cores: 8,
        socket_cores: 64,
        line_ns: [25, 90, 200],
        lines_in_flight: 16,
    },
};

/// Does at once what ranks do when their communicator has earned its areas.
pub fn give_areas(mut ranks: Vec<(&mut Core, &Communicator)>) {
    let claim =
        |(core, comm): &mut (&mut Core, &Communicator)| core.areas.claim(&core.router, comm);
    let claims: Vec<_> = ranks.iter_mut().map(claim).collect();
    for (core, comm) in ranks {
        comm.set_standing(Standing::Has(
            core.areas.add(&core.router, comm, &claims).unwrap(),
        ));
    }
}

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
    /// An allreduce's algorithm on areas, if it is not left to the tables.
    forced: Option<Forced>,
}

type Forced = fn(&mut Steps, SendBuffer, Option<Range<usize>>, RecvBuffer) -> Result<()>;

impl Call {
    fn new(collective: Collective, bytes: usize) -> Self {
        Self {
            collective,
            root: 0,
            bytes,
            is_blocking: true,
            forced: None,
        }
    }

    /// Both buffers have room for a part of every rank.
    fn take(self, steps: &mut Steps, input: SendBuffer, out: RecvBuffer) -> Result<()> {
        let Self { root, bytes, .. } = self;
        let parts = &Parts::Even(bytes);
        let (mine, result) = (input.part(0..bytes), out.part(0..bytes));
        steps.is_blocking = self.is_blocking;
        if let Some(forced) = self.forced {
            // Such a broadcast always enters the areas.
            algorithm(steps, Broadcast, 4096)?;
            return forced(steps, mine, Some(0..bytes), result);
        }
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

    fn with_areas(mut self) -> Self {
        give_areas(
            self.ranks
                .iter_mut()
                .map(|(core, world)| (core, &**world))
                .collect(),
        );
        self
    }

    /// Returns how long the call takes its slowest rank, and what crosses between nodes.
    fn run(&mut self, call: Call, buffers: &[(SendBuffer, RecvBuffer)]) -> (Duration, Traffic) {
        let start = self.network.now();
        let sum = Reducer::built_in::<f64>(Operation::Sum);
        let signature = Signature::reducing(call.collective, call.root, call.bytes, sum);
        let mut requests = Vec::new();
        for ((core, world), &(input, out)) in self.ranks.iter_mut().zip(buffers) {
            self.network.run(world.rank());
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
        let buffers = unsafe {
            (
                RawSpanMut::of(&mut input).into(),
                RawSpanMut::of(&mut out).into(),
            )
        };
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
    let most = if nodes < 4 { 40 } else { 10 };
    let usual = random.usize(1..most);
    let is_even = random.bool();
    let mut slots = |node| {
        vec![
            node;
            if is_even {
                usual
            } else {
                random.usize(1..most)
            }
        ]
    };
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
    for seed in 0..240 {
        let random = &mut Rng::with_seed(seed);
        let node_of = random_placement(random);
        let ranks = node_of.len();
        let mut cluster = Cluster::new(&node_of, random.u8(..4) == 0);
        if seed % 3 > 0 {
            cluster = cluster.with_areas();
        }
        for collective in [
            Barrier, Broadcast, Reduce, Allreduce, Gather, Scatter, Allgather, Alltoall,
        ] {
            let longest = match collective {
                Broadcast | Reduce | Allreduce => [3, 2000, 50_000][random.usize(..3)],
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
                (RawSpanMut::of(input).into(), RawSpanMut::of(out).into())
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
    let plain = (2..=12).map(|it| (it, Cluster::by_slot(4, it)));
    let with_areas = (2..=12).map(|it| (it, Cluster::by_slot(4, it).with_areas()));
    for (ranks_per_node, mut cluster) in plain.chain(with_areas) {
        let messages = [Barrier, Allreduce, Allgather, Alltoall]
            .map(|it| cluster.measure(Call::new(it, 8)).1.messages);
        assert_eq!(messages, [8, 8, 9, 12], "{ranks_per_node} ranks a node");
        let bytes = cluster.measure(long_sum).1.bytes;
        assert!(bytes <= 2 * least, "{ranks_per_node} ranks a node: {bytes}");
    }
}

/// Prints the table of docs/performance.md.
#[test]
fn the_tables_choose_the_best_shape_for_a_node_of_two_sockets() {
    let mut by_messages = Cluster::by_slot(1, 128);
    let mut on_areas = Cluster::by_slot(1, 128).with_areas();
    // The first calls find no line in any cache.
    let time = |cluster: &mut Cluster, call: Call| {
        let times = (0..if call.bytes < 1 << 20 { 6 } else { 2 }).map(|_| cluster.measure(call).0);
        times.last().unwrap().as_secs_f64() * 1e6
    };
    let mut is_best = true;
    let calls = [
        (Barrier, 0),
        (Broadcast, 8),
        (Broadcast, 1 << 20),
        (Allgather, 8),
        (Allgather, 4096),
        (Reduce, 8),
    ];
    let sums =
        [8, 256, 1024, 4 << 10, 16 << 10, 128 << 10, 1 << 20].map(|bytes| (Allreduce, bytes));
    for (collective, bytes) in calls.into_iter().chain(sums) {
        let call = Call::new(collective, bytes);
        let [messages, chosen] = [&mut by_messages, &mut on_areas].map(|it| time(it, call));
        let shapes: [Forced; 2] = [in_node::reduce, slices::reduce];
        let fits =
            |&(index, _): &(usize, _)| collective == Allreduce && (index > 0 || bytes <= 128 << 10);
        let shapes = shapes.into_iter().enumerate().filter(fits);
        let forced: Vec<f64> = shapes
            .map(|(_, it)| {
                time(
                    &mut on_areas,
                    Call {
                        forced: Some(it),
                        ..call
                    },
                )
            })
            .collect();
        let others: String = forced.iter().map(|it| format!(" {it:.1} |")).collect();
        println!("| {collective:?} | {bytes} | {chosen:.1} | {messages:.1} |{others}");
        is_best &= chosen <= 1.2 * forced.into_iter().fold(messages, f64::min);
    }
    assert!(is_best);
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
    COSTS.between.latency * steps + Duration::from_nanos(250) + COSTS.between.time(bytes)
}

/// Prints the table of docs/performance.md.
#[test]
#[ignore = "takes a minute and 3 GiB; tests/run runs it"]
fn large_clusters_stay_near_the_lower_bounds() {
    let calls = [
        (Barrier, 0, 1.4),
        (Broadcast, 8, 1.2),
        (Broadcast, 1 << 20, 2.0),
        (Allreduce, 8, 1.4),
        (Allreduce, 1 << 20, 3.1),
        (Allgather, 8, 1.7),
        (Allgather, 256, 2.1),
        (Alltoall, 8, 2.1),
    ];
    let mut rows = calls.map(|(collective, bytes, _)| format!("| {collective:?} | {bytes} |"));
    let mut is_near = true;
    for (nodes, ranks_per_node) in [(64, 64), (85, 48), (600, 7)] {
        let mut cluster = Cluster::by_slot(nodes, ranks_per_node).with_areas();
        for (row, (collective, bytes, most)) in rows.iter_mut().zip(calls) {
            let call = Call::new(collective, bytes);
            let times = [
                cluster.measure(call).0,
                lower_bound(call, nodes, ranks_per_node),
            ];
            let [time, bound] = times.map(|time| time.as_secs_f64() * 1e6);
            *row += &format!(" {time:.1} / {bound:.1} = {:.2} |", time / bound);
            is_near &= time <= most * bound;
        }
    }
    println!("{}", rows.join("\n"));
    assert!(is_near);
}
