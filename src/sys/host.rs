//! Facts about where this process runs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::thread::{CpuSet, sched_getaffinity};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Identifies one boot of one machine. It is zero where `/proc` does not say.
pub fn boot_id() -> [u8; 16] {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0).to_be_bytes()
}

/// Identifies the network namespace within one boot. It is zero where `/proc` does not say.
pub fn network_namespace() -> u64 {
    // Kernels before 3.17 have only the second.
    let link =
        fs::metadata("/proc/thread-self/ns/net").or_else(|_| fs::metadata("/proc/self/ns/net"));
    link.map_or(0, |namespace| namespace.ino())
}

/// The first two numbers of the kernel's release.
pub fn linux_version() -> (u32, u32) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).flat_map(str::parse);
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Whether the kernel drives an RDMA or a Slingshot adapter, usable or not.
pub fn has_adapter() -> bool {
    let has_entry = |class| fs::read_dir(class).is_ok_and(|mut entries| entries.next().is_some());
    ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(has_entry)
}

/// A set of processors.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
pub struct Processors([u8; CpuSet::MAX_CPU / 8]);

impl Processors {
    /// The empty set.
    pub const NONE: Self = Self([0; CpuSet::MAX_CPU / 8]);

    /// Those that this thread may run on; all of them on a machine too large to say.
    pub fn allowed() -> Self {
        let affinity = sched_getaffinity(None).ok();
        Self::of((0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_none_or(|set| set.is_set(cpu))))
    }

    /// Those in a list as the kernel prints it, such as `0-3,8`.
    pub fn from_list(list: &str) -> Self {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
        };
        Self::of(list.split(',').filter_map(range).flatten())
    }

    fn of(numbers: impl Iterator<Item = usize>) -> Self {
        let mut set = Self::NONE;
        numbers.for_each(|cpu| set.0[cpu / 8] |= 1 << (cpu % 8));
        set
    }

    /// Whether any is in both sets.
    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).any(|(ours, theirs)| ours & theirs != 0)
    }

    /// Those that are in either set.
    pub fn union(mut self, other: Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours |= theirs);
        self
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.iter().map(|bits| bits.count_ones() as usize).sum()
    }
}
