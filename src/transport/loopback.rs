//! The link by which a rank reaches itself.

use std::collections::VecDeque;
use std::ffi::CStr;

use super::{Admission, AnyTripwire, Link, Local, Operation, OwnedRecord, Sink};
use crate::error::{Fault, Refusal};
use crate::memory::{Registry, Remote, accessible};
use crate::sys::bytes::Destination;

/// Copies at once, and keeps records until it is polled.
pub struct Loopback {
    registry: &'static Registry,
    records: VecDeque<OwnedRecord>,
}

impl Loopback {
    /// A link to the memory in `registry`.
    pub fn new(registry: &'static Registry) -> Self {
        Self { registry, records: VecDeque::new() }
    }
}

/// Does the copying of `operation` in a registry of this process, and returns its record.
pub(super) fn apply(
    registry: &Registry,
    operation: &Operation<'_>,
) -> Result<Option<OwnedRecord>, Refusal> {
    let record = match *operation {
        Operation::Send(record) => Some(record),
        _ if operation.is_flush() => None,
        Operation::Packed { data, to: remote, record }
        | Operation::Transfer { local: Local::Put(data), remote, record } => {
            let access = registry.open(remote, data.len() as u64)?;
            accessible::check_read(data)?;
            access.destination()?.land(data);
            record
        }
        Operation::Transfer { local: Local::Get(into), remote, record } => {
            let access = registry.open(remote, into.len() as u64)?;
            accessible::check_write(into)?;
            into.copy_from(access.source()?);
            record
        }
    };
    Ok(record.map(OwnedRecord::from))
}

impl Link for Loopback {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        self.records.extend(apply(self.registry, operation)?);
        Ok(Admission::Finished)
    }

    fn maps(&self, _: Remote) -> bool {
        true
    }

    fn try_mapped(
        &mut self,
        remote: Remote,
        len: usize,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<(), Refusal> {
        self.registry.open(remote, len as u64)?.destination().map(act)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let any = !self.records.is_empty();
        self.records.drain(..).try_for_each(|record| sink.received(&record.borrow()))?;
        Ok(any)
    }

    fn is_busy(&self) -> bool {
        !self.records.is_empty()
    }

    fn set_watched(&mut self, _: bool) {}

    fn tripwire(&self) -> Option<AnyTripwire> {
        None
    }

    fn name(&self) -> &'static CStr {
        c"self"
    }
}
