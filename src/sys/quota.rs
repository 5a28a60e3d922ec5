//! The processor time that this process's cgroups allow.
//!
//! The standard library folds this into `available_parallelism`, which hides it in a rank that is
//! bound to one processor and does not say which ranks share it.

use std::cmp::Reverse;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The limit of one cgroup.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Quota {
    /// The inode of the cgroup, which is the same in every container of a host.
    group: U64,
    /// In thousandths of a processor.
    share: U32,
}

impl Quota {
    /// No limit.
    pub const NONE: Self = Self { group: U64::ZERO, share: U32::MAX_VALUE };

    /// The tightest of those that apply to this process.
    pub fn of_this_process() -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::tightest(&memberships, Path::new("/sys/fs/cgroup"))
    }

    /// How many processors it could keep busy, if it is a limit.
    pub fn processors(self) -> Option<f64> {
        (self != Self::NONE).then(|| f64::from(self.share.get()) / 1000.0)
    }

    /// A container may see only its own cgroup, mounted at the top. The walk upward ends there.
    fn tightest(memberships: &str, mounts: &Path) -> Self {
        let directories = memberships.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let mount = match controllers {
                "" => mounts.to_owned(),
                _ if controllers.split(',').any(|it| it == "cpu") => mounts.join("cpu"),
                _ => return None,
            };
            Some(Path::new(path).ancestors().map(move |group| mount.join(group)))
        });
        let quotas = directories.flatten().filter_map(|directory| Self::of_group(&directory));
        // Among equals the outermost counts, since more ranks share that.
        quotas.max_by_key(|quota| Reverse(quota.share.get())).unwrap_or(Self::NONE)
    }

    fn of_group(directory: &Path) -> Option<Self> {
        let read = |name| fs::read_to_string(directory.join(name)).ok();
        let text = read("cpu.max")
            .or_else(|| Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?))?;
        // No limit is `max` in version 2, and -1 in version 1.
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        let share = numbers.next()??.saturating_mul(1000).checked_div(numbers.next()??)?;
        Some(Self {
            group: fs::metadata(directory).ok()?.ino().into(),
            share: u32::try_from(share).ok()?.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts_in_either_version() {
        let mounts = std::env::temp_dir().join(format!("photon-quota-{}", std::process::id()));
        for (path, text) in [
            ("pod/cpu.max", "250000 100000\n"),
            ("pod/a/cpu.max", "max 100000\n"),
            ("pod/b/cpu.max", "125000 50000\n"),
            ("pod/c/cpu.max", "50000 100000\n"),
            ("cpu/cpu.cfs_quota_us", "400000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/free/cpu.cfs_quota_us", "-1\n"),
            ("cpu/free/cpu.cfs_period_us", "100000\n"),
        ] {
            fs::create_dir_all(mounts.join(path).parent().unwrap()).unwrap();
            fs::write(mounts.join(path), text).unwrap();
        }
        let [a, b, c, free, unmounted, none] = [
            "0::/pod/a",
            "0::/pod/b",
            "0::/pod/c",
            "3:cpuset:/pod/c\n2:cpu,cpuacct:/free",
            "2:cpu:/docker/1234",
            "0::/",
        ]
        .map(|memberships| Quota::tightest(memberships, &mounts));
        fs::remove_dir_all(&mounts).unwrap();
        assert_eq!(a, b);
        assert_eq!(
            [a, c, free, unmounted, none].map(Quota::processors),
            [Some(2.5), Some(0.5), Some(4.0), Some(4.0), None]
        );
    }
}
