//! The arithmetic of Cartesian grids, in which the last dimension varies fastest.

/// The `count` factors of `ranks` that lie closest together, largest first. None if there are no such factors.
pub fn balanced(ranks: usize, count: usize) -> Option<Vec<usize>> {
    if ranks == 0 {
        return None;
    }
    let primes = prime_factors(ranks);
    // Any factor beyond the number of primes is 1, and one such factor stands for all.
    let searched = count.min(primes.len() + 1);
    let mut best = closest(ranks, searched, &divisors(&primes), &primes)?;
    best.resize(count, 1);
    Some(best)
}

/// In ascending order, each as often as it divides `number`.
fn prime_factors(mut number: usize) -> Vec<usize> {
    let mut primes = Vec::new();
    let mut candidate = 2;
    while candidate <= number / candidate {
        if number.is_multiple_of(candidate) {
            primes.push(candidate);
            number /= candidate;
        } else {
            candidate += 1;
        }
    }
    primes.extend((number > 1).then_some(number));
    primes
}

/// Every divisor of the product of the ascending `primes`, in ascending order.
fn divisors(primes: &[usize]) -> Vec<usize> {
    let mut divisors = vec![1];
    for equal in primes.chunk_by(|left, right| left == right) {
        let coprime = divisors.len();
        for index in 0..coprime * equal.len() {
            divisors.push(divisors[index] * equal[0]);
        }
    }
    divisors.sort_unstable();
    divisors
}

/// Splits `ranks` into `count` of the ascending `candidates`, largest first, by branch and bound.
///
/// Each possible first factor is followed by the closest split of the rest. The one whose first and last factor differ
/// least wins, and of equals the one with the smaller first factor.
fn closest(
    ranks: usize,
    count: usize,
    candidates: &[usize],
    primes: &[usize],
) -> Option<Vec<usize>> {
    if count == 0 || ranks == 1 {
        return (ranks == 1).then(|| vec![1; count]);
    }
    // The first factor is at least the geometric mean, and at least the largest prime.
    let largest_prime = *primes.iter().rfind(|&&prime| ranks.is_multiple_of(prime))?;
    let too_small = candidates.partition_point(|&first| {
        first < largest_prime || first.saturating_pow(count as u32) < ranks
    });
    let spread = |factors: &[usize]| factors[0] - factors[count - 1];
    let mut best: Option<Vec<usize>> = None;
    for (index, &first) in candidates.iter().enumerate().skip(too_small) {
        let rest = ranks / first;
        // To win, every other factor must exceed `first` less the best spread. Once their product cannot be that small,
        // it cannot for any larger first factor either.
        let least_other = best.as_ref().map_or(1, |best| first - spread(best) + 1);
        if least_other.saturating_pow(count as u32 - 1) > rest {
            break;
        }
        if !ranks.is_multiple_of(first) {
            continue;
        }
        let Some(mut factors) = closest(rest, count - 1, &candidates[..=index], primes) else {
            continue;
        };
        factors.insert(0, first);
        if best
            .as_ref()
            .is_none_or(|best| spread(&factors) < spread(best))
        {
            best = Some(factors);
        }
    }
    best
}

/// Where `rank` lies.
pub fn coordinates(dimensions: &[usize], mut rank: usize) -> Vec<usize> {
    let mut coordinates = vec![0; dimensions.len()];
    for (coordinate, length) in coordinates.iter_mut().zip(dimensions).rev() {
        *coordinate = rank % length;
        rank /= length;
    }
    coordinates
}

/// The rank at `coordinates`, which wrap round in periodic dimensions and must lie inside the others.
pub fn rank(
    dimensions: &[usize],
    periodic: &[bool],
    coordinates: impl IntoIterator<Item = i128>,
) -> Option<usize> {
    let mut rank = 0;
    for ((&length, &wraps), coordinate) in dimensions.iter().zip(periodic).zip(coordinates) {
        let inside = coordinate.rem_euclid(length as i128);
        if !wraps && inside != coordinate {
            return None;
        }
        rank = rank * length + inside as usize;
    }
    Some(rank)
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
        assert_eq!(balanced(2, 0), None);
        assert_eq!(balanced(0, 2), None);
    }

    /// The rule of [`closest`], with every first factor tried.
    fn exhaustive(ranks: usize, count: usize, largest: usize) -> Option<Vec<usize>> {
        if count == 0 || ranks == 1 {
            return (ranks == 1).then(|| vec![1; count]);
        }
        (2..=largest.min(ranks))
            .filter(|&first| ranks.is_multiple_of(first))
            .filter_map(|first| {
                Some([vec![first], exhaustive(ranks / first, count - 1, first)?].concat())
            })
            .min_by_key(|factors| factors[0] - factors[count - 1])
    }

    #[test]
    fn pruning_changes_no_answer() {
        for ranks in (1..=1500).chain([5040, 30_030, 55_440, 65_536, 720_720]) {
            for count in (0..=7).chain([12, 70]) {
                let expected = exhaustive(ranks, count, ranks);
                assert_eq!(balanced(ranks, count), expected, "{ranks} in {count}");
            }
        }
    }
}
