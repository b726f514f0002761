//! Who meets whom. In a round, a node is in one pair at most.

use std::collections::BTreeSet;

use crate::Depth;

/// Two nodes, by their numbers.
pub type Pair = (usize, usize);

/// The start of a round-robin tournament. It has only a few rounds, so that a large cluster takes no longer.
pub fn first(nodes: usize, depth: Depth) -> Vec<Vec<Pair>> {
    let most = match depth {
        Depth::Reach => 3,
        Depth::Speed(_) => 7,
    };
    let pairs = |round| {
        let all = (0..nodes).map(|node| (node, partner(node, round, nodes)));
        all.filter(|&(node, partner)| node < partner && partner < nodes)
            .collect()
    };
    let rounds = if nodes < 2 {
        0
    } else {
        nodes.next_multiple_of(2) - 1
    };
    (0..rounds.min(most)).map(pairs).collect()
}

/// Rounds in which each of the `doubtful` nodes meets one of the others. Its first partners may all have been faulty.
pub fn second_opinions(nodes: usize, doubtful: &BTreeSet<usize>) -> Vec<Vec<Pair>> {
    let (doubtful, sound): (Vec<usize>, Vec<usize>) =
        (0..nodes).partition(|node| doubtful.contains(node));
    if sound.is_empty() {
        return Vec::new();
    }
    let pairs = |nodes: &[usize]| {
        nodes
            .iter()
            .zip(&sound)
            .map(|(&a, &b)| (a.min(b), a.max(b)))
            .collect()
    };
    doubtful.chunks(sound.len()).take(2).map(pairs).collect()
}

/// `rounds` with only the pairs that `is_wanted`.
pub fn only(rounds: &[Vec<Pair>], is_wanted: impl Fn(Pair) -> bool) -> Vec<Vec<Pair>> {
    let kept = rounds.iter().map(|pairs| {
        pairs
            .iter()
            .copied()
            .filter(|&pair| is_wanted(pair))
            .collect()
    });
    kept.filter(|pairs: &Vec<Pair>| !pairs.is_empty()).collect()
}

/// With an odd number of nodes, the one that sits out gets one that does not exist.
fn partner(node: usize, round: usize, nodes: usize) -> usize {
    let last = nodes.next_multiple_of(2) - 1;
    match (2 * round + last - node) % last {
        _ if node == last => round,
        other if other == node => last,
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_eight_nodes_all_meet_once() {
        for nodes in 0..=8 {
            let rounds = first(nodes, Depth::Speed(Default::default()));
            for pairs in &rounds {
                let busy: BTreeSet<usize> = pairs.iter().flat_map(|&(a, b)| [a, b]).collect();
                assert_eq!(busy.len(), 2 * pairs.len());
            }
            let mut met = rounds.concat();
            met.sort();
            assert!(
                met.into_iter()
                    .eq((0..nodes).flat_map(|a| (a + 1..nodes).map(move |b| (a, b))))
            );
        }
    }
}
