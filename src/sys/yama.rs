//! Letting peers copy to and from our memory where Yama allows that only to our ancestors.

use std::fs;

use rustix::process::{PTracer, Pid, getpid, set_ptracer};

use super::ancestors::{self, lineage};
use super::fd::StandardReserved;
use super::lock::Mutex;

/// The programs that start ranks and nothing else, by their names up to the first dot.
const LAUNCHERS: [&str; 15] = [
    "photon-run",
    "mpirun",
    "mpiexec",
    "orterun",
    "orted",
    "prterun",
    "prted",
    "hydra_pmi_proxy",
    "pmi_proxy",
    "mpispawn",
    "slurmstepd",
    "flux-shell",
    "palsd",
    "torchrun",
    "pt_elastic",
];

/// Lets `peer` into our memory if Yama is what keeps it out and one launcher has started us both.
///
/// Yama admits a process together with all its descendants. For ranks that were started by hand
/// that would be everything under the user's shell, so they go without.
pub fn admit(peer: Pid) {
    static ADMITTED: Mutex<Option<Pid>> = Mutex::new(None);

    let _reserved = StandardReserved::enter();
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if scope.trim() == "1" {
        let mut admitted = ADMITTED.lock();
        let name_of = |process| ancestors::read(process, "comm");
        if let Some(launcher) = to_admit(&lineage(getpid()), &lineage(peer), *admitted, name_of)
            && set_ptracer(PTracer::ProcessID(launcher)).is_ok()
        {
            *admitted = Some(launcher);
        }
    }
}

/// The nearest process in both lineages, if it is a launcher. Yama keeps one exception for each
/// process, so the launcher that is `admitted` already is replaced only by an ancestor of it.
fn to_admit(
    ours: &[Pid],
    theirs: &[Pid],
    admitted: Option<Pid>,
    name_of: impl Fn(Pid) -> String,
) -> Option<Pid> {
    let nearest = ours.iter().position(|process| theirs.contains(process))?;
    let (&shared, above) = ours[nearest..].split_first()?;
    let is_launcher = LAUNCHERS.contains(&name_of(shared).trim_end().split('.').next()?);
    let is_covered = admitted.is_some_and(|admitted| above.contains(&admitted));
    // Everything descends from the first process, even if that is a container's launcher.
    (is_launcher && !is_covered && !shared.is_init()).then_some(shared)
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    /// A family in which a process's parent is its number without the last digit.
    fn admitted(ours: i32, theirs: i32, before: i32) -> Option<i32> {
        let line = |raw| {
            let parent = |child: &Pid| Pid::from_raw(child.as_raw_pid() / 10);
            Vec::from_iter(iter::successors(Pid::from_raw(raw), parent))
        };
        let name_of = |process: Pid| match process.as_raw_pid() {
            1 | 1234 => "photon-run\n".into(),
            12 => "slurmstepd\n".into(),
            125 => "mpirun.openmpi\n".into(),
            _ => "bash\n".into(),
        };
        to_admit(&line(ours), &line(theirs), Pid::from_raw(before), name_of).map(Pid::as_raw_pid)
    }

    #[test]
    fn a_launcher_is_admitted_through_wrappers_and_never_narrowed() {
        assert_eq!(admitted(12341, 12342, 0), Some(1234));
        assert_eq!(admitted(12511, 12521, 0), Some(125));
        assert_eq!(admitted(12341, 1251, 1234), Some(12));
        assert_eq!(admitted(12341, 12342, 12), None);
    }

    #[test]
    fn neither_a_shell_nor_anything_above_it_is_admitted() {
        assert_eq!(admitted(1231, 1232, 0), None);
        assert_eq!(admitted(12341, 1231, 0), None);
        assert_eq!(admitted(13, 14, 0), None);
        assert_eq!(admitted(13, 24, 0), None);
    }
}
