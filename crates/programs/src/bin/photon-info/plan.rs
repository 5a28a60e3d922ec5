//! Which pairs of ranks are tried.

use std::collections::BTreeMap;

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

/// The ranks of each of the `hosts`, in the order of their first ranks.
pub fn by_host(hosts: &[String]) -> Vec<Vec<Rank>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    (0..).zip(hosts).for_each(|(rank, host)| ranks.entry(host).or_default().push(rank));
    let mut ranks = Vec::from_iter(ranks.into_values());
    ranks.sort();
    ranks
}

/// The pairs to time, in turns that have no host in two pairs. Each host sends to the next through
/// each device that its ranks use. On one host, the first two ranks are timed.
pub fn turns(hosts: &[Vec<Rank>], devices: &[&str]) -> Vec<Vec<[Rank; 2]>> {
    if let [ranks] = hosts {
        return Vec::from_iter(ranks.first_chunk().map(|&pair| vec![pair]));
    }
    let first_on_each_device = |ranks: &Vec<Rank>| {
        let firsts = BTreeMap::from_iter(ranks.iter().rev().map(|&it| (devices[it as usize], it)));
        Vec::from_iter(firsts.into_values())
    };
    let (rails, mut turns) =
        (Vec::from_iter(hosts.iter().map(first_on_each_device)), BTreeMap::<_, Vec<_>>::new());
    for (host, ours) in rails.iter().enumerate() {
        let next = (host + 1) % rails.len();
        let phase = if next == 0 { 2 } else { host % 2 };
        for (rail, &rank) in ours.iter().enumerate() {
            turns
                .entry((rail, phase))
                .or_default()
                .push([rank, rails[next][rail % rails[next].len()]]);
        }
    }
    turns.into_values().collect()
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
    fn each_device_of_each_host_is_timed_while_the_host_does_nothing_else() {
        let hosts = by_host(&["b", "a", "c", "b", "a", "b"].map(String::from));
        let turns = turns(&hosts, &["x", "x", "x", "y", "y", "y"]);
        assert_eq!(turns, [[[0, 1]], [[1, 2]], [[2, 0]], [[3, 4]], [[4, 2]]]);
    }

    #[test]
    fn a_rank_of_a_large_job_has_few_partners() {
        assert_eq!(partners(38, 40), [(0, 39), (1, 0), (2, 2), (3, 6), (4, 14)]);
        assert_eq!(partners(0, photon::internals::MOST_RANKS).len(), 20);
    }
}
