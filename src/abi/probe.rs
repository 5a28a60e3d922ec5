//! The outputs of a probe for completion ids, with the original's quirks.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;

use super::arguments::{Out, rank_or_any, set_member};
use super::types::*;
use crate::Rank;
use crate::error::Error;
use crate::job::Job;
use crate::job::{Awaited, Completion, Event, Id, Queues};
use crate::sys::cancellation;
use crate::sys::checkers::sanitizers;
use crate::sys::thread::AtExit;

/// The arguments that the probing and the waiting call share.
pub struct Probe {
    proc: c_int,
    pub queues: Queues,
    flag: Out<c_int>,
    remaining: Option<Out<c_int>>,
    id: Out<photon_cid>,
    source: Out<c_int>,
    callback: Option<unsafe extern "C" fn(photon_cid)>,
}

impl Probe {
    /// Checks the arguments, and writes the outputs of a probe that finds nothing.
    ///
    /// # Safety
    /// The pointers must be null or writable, and the callback must be safe to call with an id.
    #[inline(always)]
    pub unsafe fn begin(
        proc: c_int,
        flag: *mut c_int,
        remaining: *mut c_int,
        id: *mut photon_cid,
        source: *mut c_int,
        callback: Option<unsafe extern "C" fn(photon_cid)>,
        flags: c_int,
    ) -> Result<Self, Error> {
        // SAFETY: the caller's condition.
        let (flag, remaining, id, source) = unsafe {
            let flag = Out::required(flag, "the flag")?;
            flag.set(0);
            (
                flag,
                Out::optional(remaining),
                Out::required(id, "the id")?,
                Out::required(source, "the source")?,
            )
        };
        let queues = Queues {
            local: flags & PHOTON_PROBE_EVQ != 0,
            remote: flags & PHOTON_PROBE_LEDGER != 0,
        };
        if flags & !PHOTON_PROBE_ANY != 0 || !(queues.local || queues.remote) {
            return Err(Error::Invalid { what: "the probe's flags", value: flags });
        }
        source.set(proc);
        remaining.iter().for_each(|remaining| remaining.set(0));
        if queues.local {
            // Programs compare the id without looking at the flag.
            set_member!(id, value, 0);
        }
        Ok(Self { proc, queues, flag, remaining, id, source, callback })
    }

    /// The rank that the probe names, if it names one.
    #[inline(always)]
    pub fn peer(&self, job: &Job) -> Result<Option<Rank>, Error> {
        rank_or_any(job, self.proc)
    }

    #[inline(always)]
    pub fn count_remaining(&self, job: &Job, peer: Option<Rank>) {
        if let Some(remaining) = &self.remaining {
            remaining.set(job.remaining(peer).try_into().unwrap_or(c_int::MAX));
        }
    }

    #[inline(always)]
    pub fn has_callback(&self) -> bool {
        self.callback.is_some()
    }

    /// Does what follows a probe that does not wait, whether or not it `has_found` an event.
    #[inline(always)]
    pub fn note_outcome(&self, job: &Job, peer: Option<Rank>, has_found: bool) {
        self.count_remaining(job, peer);
        match has_found {
            true if self.queues.remote => job.found_something(),
            true => {}
            false => job.found_nothing(|| Awaited::Event(peer, self.queues)),
        }
    }

    /// Runs the callback and then writes the outputs, which a nested probe may share.
    #[inline(always)]
    pub fn report(self, Event { is_local, peer, completion }: Event) -> Result<(), Error> {
        let source = if is_local { self.proc } else { peer.cast_signed() };
        let id = match completion.into_plain() {
            Ok(value) => {
                self.call_back(if is_local {
                    by_value(value)
                } else {
                    by_pointer(&raw const value, 8)
                });
                by_value(value)
            }
            Err(completion) => {
                let (id, fault) = (as_posted(completion.id()), completion.fault());
                let id = if fault.is_some() { id } else { self.call_back_with_bytes(id, is_local) };
                keep_readable(completion);
                if let Some(fault) = fault {
                    self.hand_out(id, peer.cast_signed());
                    return Err(Error::Peer { peer, fault });
                }
                id
            }
        };
        self.hand_out(id, source);
        self.flag.set(1);
        Ok(())
    }

    #[inline(always)]
    fn call_back(&self, id: photon_cid) {
        if let Some(callback) = self.callback {
            let _uncancelled = cancellation::Disabled::enter();
            // SAFETY: the condition of `begin`.
            sanitizers::in_program(|| unsafe { callback(id) });
        }
    }

    /// Returns the id for the out parameter, where 8 remote bytes are a value.
    #[inline(always)]
    fn call_back_with_bytes(&self, id: photon_cid, is_local: bool) -> photon_cid {
        let first = ptr::with_exposed_provenance::<u64>(id.value as usize);
        // SAFETY: the bytes of a live completion are at least one aligned word.
        let out = if !is_local && id.size == 8 { by_value(unsafe { first.read() }) } else { id };
        self.call_back(id);
        out
    }

    #[inline(always)]
    fn hand_out(&self, id: photon_cid, source: c_int) {
        set_member!(self.id, value, id.value);
        set_member!(self.id, size, id.size);
        self.source.set(source);
    }
}

/// Keeps the bytes of this thread's latest id until there is another.
#[cold]
fn keep_readable(completion: Completion) {
    thread_local! {
        static LATEST: Cell<Option<ManuallyDrop<Completion>>> = const { Cell::new(None) };
    }
    static RELEASE: AtExit = AtExit::new(|| drop(LATEST.take().map(ManuallyDrop::into_inner)));
    match LATEST.replace(Some(ManuallyDrop::new(completion))) {
        Some(earlier) => drop(ManuallyDrop::into_inner(earlier)),
        None => RELEASE.arm(),
    }
}

#[inline(always)]
fn by_value(value: u64) -> photon_cid {
    photon_cid { value, size: 0 }
}

#[inline(always)]
fn by_pointer(first: *const u64, size: u32) -> photon_cid {
    photon_cid { value: first.expose_provenance() as u64, size }
}

fn as_posted(id: Id<'_>) -> photon_cid {
    match id {
        Id::Value(value) => by_value(value),
        Id::Bytes(bytes) => photon_cid { value: bytes.address() as u64, size: bytes.len() as u32 },
    }
}
