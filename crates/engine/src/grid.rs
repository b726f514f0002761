//! The arithmetic of Cartesian grids, in which the last dimension varies fastest.

/// The `count` factors of `ranks` that lie closest together, largest first. None if there are no such factors.
pub fn balanced(ranks: usize, count: usize) -> Option<Vec<usize>> {
    let divisors: Vec<usize> = (1..=ranks.isqrt())
        .filter(|low| ranks.is_multiple_of(*low))
        .flat_map(|low| [low, ranks / low])
        .collect();
    // Beyond this many, all are 1.
    let mut best =
        closest(ranks, count.min(usize::BITS as usize), ranks, &divisors).filter(|_| ranks > 0)?;
    best.resize(count, 1);
    Some(best)
}

fn closest(ranks: usize, count: usize, largest: usize, divisors: &[usize]) -> Option<Vec<usize>> {
    if count == 0 || ranks == 1 {
        return (ranks == 1).then(|| vec![1; count]);
    }
    let may_lead = |first: &&usize| {
        (2..=largest).contains(*first)
            && ranks.is_multiple_of(**first)
            && first.saturating_pow(count as u32) >= ranks
    };
    let complete = |&first: &usize| {
        Some(
            [
                vec![first],
                closest(ranks / first, count - 1, first, divisors)?,
            ]
            .concat(),
        )
    };
    divisors
        .iter()
        .filter(may_lead)
        .filter_map(complete)
        .min_by_key(|factors| (factors[0] - factors[count - 1], factors.clone()))
}

/// Where `rank` lies.
pub fn coordinates(dimensions: &[usize], mut rank: usize) -> Vec<usize> {
    let mut coordinates = vec![0; dimensions.len()];
    for (coordinate, length) in coordinates.iter_mut().zip(dimensions).rev() {
        (*coordinate, rank) = (rank % length, rank / length);
    }
    coordinates
}

/// The rank at `coordinates`, which wrap round in periodic dimensions and must lie inside the others.
pub fn rank(
    dimensions: &[usize],
    periodic: &[bool],
    coordinates: impl IntoIterator<Item = i128>,
) -> Option<usize> {
    dimensions.iter().zip(periodic).zip(coordinates).try_fold(
        0,
        |rank, ((&length, &wraps), coordinate)| {
            let inside = coordinate.rem_euclid(length as i128);
            (wraps || inside == coordinate).then_some(rank * length + inside as usize)
        },
    )
}

/// The rank that lies `distance` from `from` along one dimension.
pub fn neighbor(
    dimensions: &[usize],
    periodic: &[bool],
    from: usize,
    dimension: usize,
    distance: i128,
) -> Option<usize> {
    let moved = |(index, coordinate): (usize, usize)| {
        coordinate as i128 + if index == dimension { distance } else { 0 }
    };
    rank(
        dimensions,
        periodic,
        coordinates(dimensions, from)
            .into_iter()
            .enumerate()
            .map(moved),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_are_as_close_as_they_can_be() {
        for (ranks, factors) in [
            (72, &[9, 8][..]),
            (7, &[7, 1]),
            (360, &[9, 8, 5]),
            (1, &[]),
            (16, &[2, 2, 2, 2, 1]),
        ] {
            assert_eq!(balanced(ranks, factors.len()).unwrap(), factors);
        }
        assert_eq!((balanced(2, 0), balanced(0, 2)), (None, None));
    }
}
