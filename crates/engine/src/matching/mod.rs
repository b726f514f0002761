//! MPI's matching rules: a message meets the oldest receive that wants it, and a receive the oldest such message.
//!
//! Programs mostly match near the front of a short queue, which is searched in order. Once a search runs long the queue
//! gets an index, so that a million entries cost little more for each than ten do.

mod pattern;
mod posted;
mod unexpected;

pub use self::pattern::Pattern;
pub use self::posted::{PostedQueue, Ticket};
pub use self::unexpected::UnexpectedQueue;

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    /// Removes the first entry of `model` that passes `test`.
    fn take_first<T>(
        model: &mut Vec<(Pattern, T)>,
        test: impl Fn(&Pattern) -> bool,
    ) -> Option<(Pattern, T)> {
        model
            .iter()
            .position(|(pattern, _)| test(pattern))
            .map(|position| model.remove(position))
    }

    fn agree(steps: Vec<(u8, u64, Option<u32>, Option<u32>)>) {
        let mut posted = PostedQueue::default();
        let mut unexpected = UnexpectedQueue::default();
        let mut posted_model = Vec::new();
        let mut unexpected_model = Vec::new();
        // Messages that have been received, and may be given back.
        let mut taken = Vec::new();
        for (id, (action, context, source, tag)) in steps.into_iter().enumerate() {
            let wanted = Pattern {
                context,
                source,
                tag,
            };
            let sent = Pattern {
                context,
                source: source.or(Some(0)),
                tag: tag.or(Some(0)),
            };
            if action < 2 {
                let expected = take_first(&mut posted_model, |receive| receive.accepts(&sent));
                assert_eq!(posted.take(&sent), expected.map(|(_, (id, _))| id));
                if expected.is_none() {
                    unexpected.push(sent, id);
                    unexpected_model.push((sent, id));
                }
            } else if action < 4 {
                let expected = take_first(&mut unexpected_model, |message| wanted.accepts(message));
                assert_eq!(
                    unexpected.find(&wanted).map(|id| unexpected.remove(id)),
                    expected
                );
                taken.extend(expected);
                if expected.is_none() {
                    posted_model.push((wanted, (id, posted.next_ticket())));
                    posted.push(wanted, id);
                }
            } else if action == 5 && !taken.is_empty() {
                let (pattern, number) = taken.swap_remove(id % taken.len());
                unexpected.insert(pattern, number, |_, &other| other < number);
                let place = unexpected_model.partition_point(|&(_, other)| other < number);
                unexpected_model.insert(place, (pattern, number));
            } else if let Some((pattern, (_, ticket))) =
                take_first(&mut posted_model, |receive| receive.tag == tag)
            {
                posted.cancel(pattern, ticket);
            }
        }
        assert_eq!(posted.is_empty(), posted_model.is_empty());
        assert_eq!(
            unexpected
                .iter()
                .map(|(pattern, &id)| (pattern, id))
                .collect::<Vec<_>>(),
            unexpected_model
        );
    }

    proptest! {
        #[test]
        fn both_queues_agree_with_plain_lists(
            steps in vec((0..6u8, 0..2u64, option::weighted(0.9, 0..8u32), option::weighted(0.9, 0..8u32)), 0..600),
        ) {
            agree(steps);
        }
    }
}
