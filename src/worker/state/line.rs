//! The order in which a broker's waiting queues are claimed from.
//!
//! A queue waits while it may have work and holds no claim. Its virtual time then stands still, so the queues can be kept
//! sorted. Comparing them all for each claim would make a drain's time grow with the square of their number.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::QueueId;

/// Where a queue stands. The fields are compared in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    rank: Reverse<i16>,
    /// The bits of a float that is not negative sort as its value does.
    virtual_time_bits: u64,
    id: QueueId,
    weight: usize,
}

impl Place {
    pub fn new(id: QueueId, rank: i16, weight: usize, virtual_time: f64) -> Self {
        Self { rank: Reverse(rank), virtual_time_bits: virtual_time.to_bits(), id, weight }
    }
}

#[derive(Default)]
pub(super) struct Line {
    places: BTreeSet<Place>,
    weight_of_rank: BTreeMap<Reverse<i16>, usize>,
}

impl Line {
    /// Moves a queue from one place to another. `None` is outside the line.
    pub fn relocate(&mut self, from: Option<Place>, to: Option<Place>) {
        if let Some(place) = from.filter(|place| self.places.remove(place)) {
            *self.weight_of_rank.entry(place.rank).or_default() -= place.weight;
        }
        if let Some(place) = to.filter(|&place| self.places.insert(place)) {
            *self.weight_of_rank.entry(place.rank).or_default() += place.weight;
        }
    }

    /// The queue that has used the least time in the highest rank, and the weight of all that wait in that rank.
    pub fn first(&self) -> Option<(QueueId, usize)> {
        let first = self.places.first()?;
        Some((first.id, *self.weight_of_rank.get(&first.rank)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_rank_comes_first_and_within_it_the_least_time() {
        let places = [(1, 0, 1, 0.0), (2, 5, 2, 10.0), (3, 5, 4, 9.5), (4, -1, 8, 0.0)]
            .map(|(id, rank, weight, time)| Some(Place::new(QueueId(id), rank, weight, time)));
        let mut line = Line::default();
        places.into_iter().for_each(|place| line.relocate(None, place));
        for (index, weight) in [(2, 6), (1, 2), (0, 1), (3, 8)] {
            assert_eq!(line.first(), Some((QueueId(index as u64 + 1), weight)));
            line.relocate(places[index], None);
        }
        assert_eq!(line.first(), None);
    }
}
