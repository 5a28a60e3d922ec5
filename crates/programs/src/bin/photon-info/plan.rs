//! Which pairs of ranks are tried.

use photon::Rank;

/// Up to this size every pair is tried. The pairs of a larger job would cost too many connections.
pub const LARGEST_COMPLETE: u32 = 32;

/// How far round the ring of ranks each rank's partners are. Powers of two reach the same host, the
/// next, and far across the network, however the ranks are laid out.
pub fn distances(size: u32) -> Vec<u32> {
    let is_tried = |distance: &u32| size <= LARGEST_COMPLETE || distance.is_power_of_two();
    if size == 1 { vec![0] } else { (1..=size / 2).filter(is_tried).collect() }
}

/// The partners that `rank` tries, each with the index of its distance. No pair is tried twice.
pub fn partners(rank: Rank, size: u32) -> Vec<(usize, Rank)> {
    let is_ours = |&(_, distance): &(usize, u32)| distance * 2 != size || rank < distance;
    let distances = distances(size).into_iter().enumerate().filter(is_ours);
    distances.map(|(index, distance)| (index, (rank + distance) % size)).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_small_job_tries_each_pair_once() {
        for size in 2..=LARGEST_COMPLETE {
            let mut pairs = HashSet::new();
            for rank in 0..size {
                for (_, peer) in partners(rank, size) {
                    assert!(peer != rank && pairs.insert((rank.min(peer), rank.max(peer))));
                }
            }
            assert_eq!(pairs.len() as u32, size * (size - 1) / 2);
        }
    }

    #[test]
    fn a_rank_of_a_large_job_has_few_partners() {
        assert_eq!(partners(38, 40), [(0, 39), (1, 0), (2, 2), (3, 6), (4, 14)]);
        assert_eq!(partners(0, photon::internals::MOST_RANKS).len(), 20);
    }
}
