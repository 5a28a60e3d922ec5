//! Which of a host's adapters a rank should take: the nearest to its processors, and among equals
//! a different one from its neighbours.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::sys::host::Processors;

/// The distance that Linux gives from a NUMA node to itself.
const LOCAL: u32 = 10;

/// Where the ranks of one host run.
#[derive(Clone)]
pub struct Locality {
    sysfs: PathBuf,
    /// The processors of the ranks that come before this one on the host.
    earlier: Vec<Processors>,
    ours: Processors,
}

struct Node {
    processors: Processors,
    /// To each node, in the order of their numbers.
    distances: Vec<u32>,
}

impl Locality {
    /// That of a rank which may run on `ours`, after so many `earlier` ranks on its host.
    pub fn new(earlier: Vec<Processors>, ours: Processors) -> Self {
        Self { sysfs: "/sys".into(), earlier, ours }
    }

    /// That of a process which knows of no other.
    pub fn alone() -> Self {
        Self::new(Vec::new(), Processors::allowed())
    }

    /// How many ranks come before this one on its host.
    pub fn local_rank(&self) -> usize {
        self.earlier.len()
    }

    /// Sorts `devices` that are otherwise equal, so that this rank should take the first.
    ///
    /// `directory` gives a device's place under `/sys`, where its `numa_node` is: such as
    /// `class/infiniband/mlx5_0/device` or `bus/pci/devices/0000:3b:00.0`. One that has none counts
    /// as near. Every rank of the host must pass the devices in the same order.
    pub fn sort<T>(&self, devices: &mut [T], directory: impl Fn(&T) -> PathBuf) {
        if devices.len() < 2 {
            return;
        }
        let nodes = self.nodes();
        let node_of = |device: &T| {
            let number = read(&self.sysfs.join(directory(device)).join("numa_node"));
            nodes.get(&number.parse().ok()?)
        };
        let distance = |from: Option<&Node>, rank: &Processors| {
            let all = from.iter().flat_map(|from| nodes.values().zip(&from.distances));
            let used = all.filter(|(to, _)| to.processors.intersects(rank));
            used.map(|(_, &distance)| distance).min().unwrap_or(LOCAL)
        };
        let places = Vec::from_iter(devices.iter().map(node_of));
        let nearest = |rank: &Processors| {
            let least = places.iter().map(|&node| distance(node, rank)).min();
            Vec::from_iter(places.iter().map(|&node| Some(distance(node, rank)) == least))
        };
        let ours = nearest(&self.ours);
        let turn = self.earlier.iter().filter(|rank| nearest(rank) == ours).count();
        let from_us = |device: &T| distance(node_of(device), &self.ours);
        devices.sort_by_cached_key(from_us);
        for equals in devices.chunk_by_mut(|a, b| from_us(a) == from_us(b)) {
            equals.rotate_left(turn % equals.len());
        }
    }

    /// The NUMA nodes, by number.
    fn nodes(&self) -> BTreeMap<u32, Node> {
        let describe = |entry: fs::DirEntry| {
            let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            let distances = read(&entry.path().join("distance"));
            let distances = distances.split_whitespace().flat_map(str::parse).collect();
            let processors = Processors::from_list(&read(&entry.path().join("cpulist")));
            Some((number, Node { processors, distances }))
        };
        let entries = fs::read_dir(self.sysfs.join("devices/system/node"));
        entries.into_iter().flatten().flatten().filter_map(describe).collect()
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets of two nodes each, whose numbers have gaps and do not sort as text.
    const NODES: [(u32, &str, &str); 4] = [
        (0, "0-3,16-19", "10 12 32 32"),
        (1, "4-7,20-23", "12 10 32 32"),
        (8, "8-11", "32 32 10 12"),
        (10, "12-15", "32 32 12 10"),
    ];

    /// The order in which each of the `ranks` takes the devices `a`, `b` and so on, which are on
    /// these `nodes`.
    fn orders(test: &str, nodes: &[&str], ranks: &[&str]) -> Vec<String> {
        let sysfs = std::env::temp_dir().join(format!("photon-{test}-{}", std::process::id()));
        let write = |path: String, text: &str| {
            fs::create_dir_all(sysfs.join(&path).parent().unwrap()).unwrap();
            fs::write(sysfs.join(path), format!("{text}\n")).unwrap();
        };
        for (number, processors, distances) in NODES {
            write(format!("devices/system/node/node{number}/cpulist"), processors);
            write(format!("devices/system/node/node{number}/distance"), distances);
        }
        ('a'..).zip(nodes).for_each(|(name, node)| write(format!("{name}/numa_node"), node));
        let ranks = Vec::from_iter(ranks.iter().map(|list| Processors::from_list(list)));
        let order = |rank: usize| {
            let (earlier, ours) = (ranks[..rank].to_vec(), ranks[rank]);
            let mut devices = Vec::from_iter(('a'..).take(nodes.len()));
            let locality = Locality { sysfs: sysfs.clone(), earlier, ours };
            locality.sort(&mut devices, |name| name.to_string().into());
            String::from_iter(devices)
        };
        let orders = (0..ranks.len()).map(order).collect();
        fs::remove_dir_all(&sysfs).unwrap();
        orders
    }

    #[test]
    fn a_rank_takes_the_device_of_its_node_or_else_of_its_socket() {
        let ranks = ["19", "4-5", "8", "15"];
        assert_eq!(orders("nearest", &["10", "0"], &ranks), ["ba", "ba", "ab", "ab"]);
    }

    #[test]
    fn ranks_that_alternate_between_sockets_spread_over_the_devices_of_each() {
        let ranks = ["0", "8", "1", "9", "2", "10"];
        assert_eq!(
            orders("alternate", &["0", "0", "8", "8"], &ranks),
            ["abcd", "cdab", "badc", "dcba", "abcd", "cdab"]
        );
    }

    #[test]
    fn ranks_spread_over_all_if_they_are_unbound_or_the_devices_have_no_node() {
        let spread = ["abc", "bca", "cab", "abc"];
        assert_eq!(orders("unbound", &["0", "1", "8"], &["0-23"; 4]), spread);
        assert_eq!(orders("nowhere", &["-1", "-1", ""], &["0", "4", "8", "12"]), spread);
    }
}
