//! Links within one process, with seeded delays and little room, for testing the protocols.
//!
//! They do the least that [`Link`] promises: nothing happens until the target polls, a transfer's
//! buffer is used as late as possible, and every refusal is found at the target.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::CStr;
use std::sync::Arc;

use super::{
    Admission, AnyTripwire, Link, Local, Operation, OwnedRecord, Record, Sink, Tripwire, loopback,
};
use crate::Rank;
use crate::error::{Fault, Refusal};
use crate::memory::{Registry, Remote};
use crate::sys::bytes::Source;
use crate::sys::lock::Lock;

/// The peers whose unwatched links have news for one rank.
pub type News = Arc<Lock<BTreeSet<Rank>>>;

/// A rank, as its links know it.
#[derive(Clone)]
pub struct End {
    pub rank: Rank,
    pub registry: &'static Registry,
    pub news: News,
}

enum Flight {
    Send(OwnedRecord),
    Packed(Vec<u8>, Remote, Option<OwnedRecord>),
    Transfer(Local, Remote, Option<OwnedRecord>),
}

/// What is on its way to one end.
#[derive(Default)]
struct Inbox {
    flights: VecDeque<Flight>,
    /// For each of that end's flights that has landed, whether it is awaited, and how it went.
    outcomes: VecDeque<(bool, Result<(), Refusal>)>,
    watched: bool,
}

struct Wire {
    inboxes: [Inbox; 2],
    random: fastrand::Rng,
    capacity: usize,
    cut: bool,
}

/// One end of a wire.
#[derive(Clone)]
pub struct Simulated {
    wire: Arc<Lock<Wire>>,
    ends: [End; 2],
    side: usize,
}

impl Simulated {
    /// Both ends of a wire that holds `capacity` operations each way.
    pub fn pair(ends: [End; 2], capacity: usize, seed: u64) -> [Self; 2] {
        let random = fastrand::Rng::with_seed(seed);
        let wire =
            Arc::new(Lock::new(Wire { inboxes: Default::default(), random, capacity, cut: false }));
        [0, 1].map(|side| Self { wire: wire.clone(), ends: ends.clone(), side })
    }

    /// This end dies. Of what it had sent, the part up to its first unfinished transfer arrives.
    pub fn die(&self) {
        let mut wire = self.wire.lock();
        let flights = &mut wire.inboxes[1 - self.side].flights;
        let whole = flights.iter().take_while(|flight| !matches!(flight, Flight::Transfer(..)));
        flights.truncate(whole.count());
        wire.cut = true;
    }

    /// The path between the ends fails, and nothing that was on its way arrives.
    pub fn lose_everything(&self) {
        self.wire.lock().inboxes = Default::default();
    }

    fn notify(&self, wire: &Wire) {
        if !wire.inboxes[1 - self.side].watched {
            self.ends[1 - self.side].news.lock().insert(self.ends[self.side].rank);
        }
    }

    /// Says whether its initiator awaits it, and how it went.
    fn land(&self, flight: &Flight) -> (bool, Result<Option<OwnedRecord>, Refusal>) {
        let (awaited, operation) = match flight {
            Flight::Send(record) => (false, Operation::Send(record.borrow())),
            Flight::Packed(data, to, record) => {
                let record = record.as_ref().map(OwnedRecord::borrow);
                (record.is_none(), Operation::Packed { data: data[..].into(), to: *to, record })
            }
            &Flight::Transfer(local, remote, ref record) => {
                let record = record.as_ref().map(OwnedRecord::borrow);
                (true, Operation::Transfer { local, remote, record })
            }
        };
        (awaited, loopback::apply(self.ends[self.side].registry, &operation))
    }
}

impl Link for Simulated {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        let mut wire = self.wire.lock();
        let (ours, theirs) = (&wire.inboxes[self.side], &wire.inboxes[1 - self.side]);
        if theirs.flights.len() + ours.outcomes.len() >= wire.capacity {
            return Ok(Admission::Full);
        }
        let (flight, finished) = match *operation {
            Operation::Send(record) => (Flight::Send(record.into()), true),
            Operation::Packed { data, to, record } => {
                (Flight::Packed(data.to_vec(), to, record.map(Into::into)), record.is_some())
            }
            Operation::Transfer { local, remote, record } => {
                (Flight::Transfer(local, remote, record.map(Into::into)), false)
            }
        };
        wire.inboxes[1 - self.side].flights.push_back(flight);
        self.notify(&wire);
        Ok(if finished { Admission::Finished } else { Admission::Started })
    }

    fn try_put(&mut self, data: Source<'static>, to: Remote, word: u64, packed: bool) -> Admission {
        let record = Some(Record::quick(word));
        let operation = match packed {
            true => Operation::Packed { data, to, record },
            false => Operation::Transfer { local: Local::Put(data), remote: to, record },
        };
        self.submit(&operation).unwrap_or(Admission::Full)
    }

    fn try_receive(&mut self) -> Option<u64> {
        let mut wire = self.wire.lock();
        let flights = &mut wire.inboxes[self.side].flights;
        let Some(Flight::Send(record)) = flights.front() else { return None };
        let word = Some(record.word).filter(|_| record.kind == Record::QUICK)?;
        flights.pop_front();
        wire.inboxes[1 - self.side].outcomes.push_back((false, Ok(())));
        self.notify(&wire);
        Some(word)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let mut wire = self.wire.lock();
        let mut moved = false;
        while (wire.cut || wire.random.bool())
            && let Some(flight) = wire.inboxes[self.side].flights.pop_front()
        {
            let (awaited, landed) = self.land(&flight);
            if let Ok(Some(record)) = &landed {
                sink.received(&record.borrow())?;
            }
            wire.inboxes[1 - self.side].outcomes.push_back((awaited, landed.map(drop)));
            self.notify(&wire);
            moved = true;
        }
        while (wire.cut || wire.random.bool())
            && let Some(outcome) = wire.inboxes[self.side].outcomes.pop_front()
        {
            match outcome {
                (true, outcome) => sink.finished(outcome),
                (false, Err(refusal)) => sink.lost(refusal),
                (false, Ok(())) => {}
            }
            moved = true;
        }
        Ok(moved)
    }

    fn is_busy(&self) -> bool {
        false
    }

    fn set_watched(&mut self, watched: bool) {
        self.wire.lock().inboxes[self.side].watched = watched;
    }

    fn tripwire(&self) -> Option<AnyTripwire> {
        Some(AnyTripwire::Other(Arc::new(self.clone())))
    }

    fn name(&self) -> &'static CStr {
        c"simulated"
    }
}

impl Tripwire for Simulated {
    fn is_tripped(&self) -> bool {
        let inbox = &self.wire.lock().inboxes[self.side];
        !inbox.flights.is_empty() || !inbox.outcomes.is_empty()
    }
}
