//! The arithmetic of Cartesian grids, in which the last dimension varies fastest.

/// The `count` factors of `ranks` whose largest and smallest differ least, largest first. Of equals it gives the first in
/// lexical order. None if there are no such factors.
pub fn balanced(ranks: usize, count: usize) -> Option<Vec<usize>> {
    if ranks == 0 {
        return None;
    }
    let mut primes = prime_factors(ranks);
    if count >= primes.len() {
        primes.reverse();
        primes.resize(count, 1);
        return Some(primes);
    }
    let mut search = Search {
        primes: &primes,
        count,
        chosen: Vec::new(),
        best: None,
    };
    search.split(ranks, &divisors(&primes));
    search.best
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

/// A search for the closest factors, by branch and bound.
struct Search<'a> {
    primes: &'a [usize],
    count: usize,
    /// The factors so far, largest first.
    chosen: Vec<usize>,
    best: Option<Vec<usize>>,
}

impl Search<'_> {
    /// Tries the ways to make up `rest` from the ascending `candidates`.
    fn split(&mut self, rest: usize, candidates: &[usize]) {
        let missing = (self.count - self.chosen.len()) as u32;
        if missing == 0 {
            if rest == 1 && self.chosen[self.count - 1] >= self.least_to_win(self.chosen[0]) {
                self.best = Some(self.chosen.clone());
            }
            return;
        }
        // The next factor is the largest of those missing, so it is at least their geometric mean, and any prime in them.
        let largest_prime = self.primes.iter().rfind(|&&it| rest.is_multiple_of(it));
        let too_small = candidates.partition_point(|next| {
            Some(next) < largest_prime || next.saturating_pow(missing) < rest
        });
        for (index, &next) in candidates.iter().enumerate().skip(too_small) {
            let least = self.least_to_win(*self.chosen.first().unwrap_or(&next));
            // A larger `next` would leave still less for the factors after it.
            if least.saturating_pow(missing - 1) > rest / next {
                break;
            }
            if rest.is_multiple_of(next) {
                self.chosen.push(next);
                self.split(rest / next, &candidates[..=index]);
                self.chosen.pop();
            }
        }
    }

    /// What every factor must reach to beat the best so far, whose first factor is no larger than `first`.
    fn least_to_win(&self, first: usize) -> usize {
        let spread = |best: &Vec<usize>| best[0] - best[self.count - 1];
        self.best
            .as_ref()
            .map_or(1, |best| first - spread(best) + 1)
    }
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

    /// Every split into factors of at most `largest`, in lexical order.
    fn splits(ranks: usize, count: usize, largest: usize) -> Vec<Vec<usize>> {
        if count == 0 || ranks == 1 {
            return Vec::from_iter((ranks == 1).then(|| vec![1; count]));
        }
        let starting_with = |first: usize| {
            let rests = splits(ranks / first, count - 1, first).into_iter();
            rests.map(move |rest| [vec![first], rest].concat())
        };
        (2..=largest.min(ranks))
            .filter(|&first| ranks.is_multiple_of(first))
            .flat_map(starting_with)
            .collect()
    }

    #[test]
    fn pruning_changes_no_answer() {
        for ranks in (1..=4000).chain([5040, 30_030, 55_440, 65_536, 720_720]) {
            for count in (0..=7).chain([12, 70]) {
                let all = splits(ranks, count, ranks).into_iter();
                let expected = all.min_by_key(|it| it.first().map(|first| first - it[count - 1]));
                assert_eq!(balanced(ranks, count), expected, "{ranks} in {count}");
            }
        }
    }
}
