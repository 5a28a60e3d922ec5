//! The shape of the tree, which the root decides as the ranks call it.
//!
//! The first rank to call from a host is that host's leader. The others of the host hang below it,
//! by Unix sockets, and the leaders below the root. So a round crosses the network once for each
//! host, and a job on few hosts needs no port but the root's.

use std::collections::{BTreeMap, VecDeque};

use crate::Rank;
use crate::wireup::Address;

/// The most children that a rank has on its own host, and the most on others.
pub const FAN_OUT: u32 = 16;

/// Ranks that give the same one can reach each other's Unix sockets.
pub type HostId = [u8; 40];

/// What a rank on the root's host gives.
pub const ROOTS_HOST: HostId = [0; _];

/// A rank that can take children.
#[derive(Clone, Default)]
pub struct Parent {
    pub rank: Rank,
    /// How many connections lie between it and the root.
    pub depth: u8,
    /// Where it listens, encoded. The root's is empty.
    pub address: Vec<u8>,
}

/// Parents that have room, those nearest the root first.
#[derive(Default)]
struct Vacancies {
    parents: VecDeque<Parent>,
    /// How many children the first has been given.
    taken: u32,
}

impl Vacancies {
    fn with_root() -> Self {
        Self { parents: [Parent::default()].into(), taken: 0 }
    }

    fn take(&mut self) -> Option<Parent> {
        let first = self.parents.front()?.clone();
        self.taken = (self.taken + 1) % FAN_OUT;
        self.parents.pop_front_if(|_| self.taken == 0);
        Some(first)
    }
}

/// The room that is left in the tree.
pub struct Layout {
    hosts: BTreeMap<HostId, Vacancies>,
    leaders: Vacancies,
}

impl Layout {
    /// A tree of the root alone.
    pub fn new() -> Self {
        let hosts = [(ROOTS_HOST, Vacancies::with_root())].into();
        Self { hosts, leaders: Vacancies::with_root() }
    }

    /// Chooses the parent of `rank`. Its `offer` is its host's id and its address, or else empty.
    /// Where nobody has room, the root does.
    pub fn place(&mut self, rank: Rank, offer: &[u8]) -> Parent {
        let Some((host, address)) = offer.split_first_chunk() else { return Parent::default() };
        let neighbours = self.hosts.entry(*host).or_default();
        let is_leader = neighbours.parents.is_empty();
        let parent = neighbours.take().or_else(|| self.leaders.take()).unwrap_or_default();
        let placed =
            Parent { rank, depth: parent.depth.saturating_add(1), address: address.into() };
        if is_leader && Address::decode(address).is_some_and(|address| address.is_public()) {
            self.leaders.parents.push_back(placed.clone());
        }
        neighbours.parents.push_back(placed);
        parent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_has_a_shallow_tree_that_enters_each_host_once() {
        const SIZE: u32 = 100_000;
        const HOSTS: u32 = 782;
        let mut address = Address::default().encode(1);
        *address.last_mut().unwrap() = 7;
        let (mut layout, mut children) = (Layout::new(), vec![0; SIZE as usize]);
        let (mut depth, mut crossings) = (0, 0);
        for rank in 1..SIZE {
            let mut host = ROOTS_HOST;
            host[..4].copy_from_slice(&(rank % HOSTS).to_le_bytes());
            let parent = layout.place(rank, &[&host[..], &address].concat());
            children[parent.rank as usize] += 1;
            crossings += u32::from(parent.rank % HOSTS != rank % HOSTS);
            depth = depth.max(parent.depth + 1);
        }
        assert_eq!((children.into_iter().max(), depth), (Some(2 * FAN_OUT), 5));
        assert_eq!(crossings, HOSTS - 1);
    }
}
