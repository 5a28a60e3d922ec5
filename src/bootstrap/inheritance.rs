//! Recognising variables that a process has only inherited from a rank that used them.
//!
//! Such a process would wait for ranks that never come, or take its ancestor's place. So a rank
//! leaves a digest of the variables in two places. Its environment reaches descendants that have
//! been orphaned, and its memory map is there for those that were given an older copy of the
//! environment, as Python and Java do.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::{env, fs};

use rustix::process::getpid;
use sha2::{Digest, Sha256};

use crate::error::SetupError;
use crate::sys::{ancestors, environment, mapping};

/// A set of variables that together give one process its place in one job.
pub struct Variables {
    names: &'static [&'static str],
    /// The variable that records who has used them.
    record: &'static str,
}

/// Those of `photon-run`, or of the user.
pub const OWN: Variables = Variables {
    names: &["PHOTON_ROOT", "PHOTON_SECRET", "PHOTON_RANK", "PHOTON_SIZE"],
    record: "_PHOTON_ROOT_USED",
};

/// Those of a launcher that speaks PMI-1 or PMIx.
pub const LAUNCHERS: Variables = Variables {
    names: &["PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK", "PMIX_NAMESPACE", "PMIX_RANK"],
    record: "_PHOTON_PMI_USED",
};

impl Variables {
    /// Fails if another process that this one descends from has used the same values.
    pub fn check_unused(&self) -> Result<(), SetupError> {
        let (digest, me) = (self.digest(), getpid());
        let recorded = env::var(self.record).unwrap_or_default();
        let user = match recorded.strip_prefix(&format!("{digest}:")) {
            Some(user) => Some(user.to_owned()).filter(|user| *user != me.to_string()),
            None => (ancestors::lineage(me).into_iter().skip(1))
                .find(|&ancestor| ancestors::read(ancestor, "maps").contains(&digest))
                .map(|ancestor| ancestor.to_string()),
        };
        let Some(user) = user else { return Ok(()) };
        let names =
            Vec::from_iter(self.names.iter().copied().filter(|it| env::var_os(it).is_some()));
        Err(SetupError(format!(
            "{} were inherited from process {user}, which has used them: the child of a rank \
             cannot join its job. Start the child with a launcher of its own, or without those \
             variables",
            names.join(", ")
        )))
    }

    /// Records that this process has used them.
    pub fn mark_used(&self) {
        let digest = self.digest();
        let record = format!("{digest}:{}", getpid());
        if env::var(self.record).as_ref() != Ok(&record) {
            environment::set(self.record, &record);
            // If this fails, the environment still covers most children.
            let _ = CString::new(digest).map(|label| mapping::show_in_memory_map(&label));
        }
    }

    fn digest(&self) -> String {
        let mut hash = Sha256::new();
        for &name in self.names {
            let value = env::var_os(name).unwrap_or_default();
            hash.update([name.as_bytes(), value.as_encoded_bytes(), b"\0"].concat());
            // Every job has the same few descriptor numbers, but its own sockets.
            if name == "PMI_FD"
                && !value.is_empty()
                && let Ok(socket) = fs::metadata(format!("/proc/self/fd/{}", value.display()))
            {
                hash.update(socket.ino().to_le_bytes());
            }
        }
        format!("rank-{}", hex::encode(&hash.finalize()[..12]))
    }
}
