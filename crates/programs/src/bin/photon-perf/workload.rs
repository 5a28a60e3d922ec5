//! What the two ranks do for each operation, and how long it takes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use photon::internals::abi::types::*;

use crate::calls::{Outcome, Pair};

const ROUNDS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Put,
    Get,
    Atomic,
    Send,
    Rendezvous,
}

impl Operation {
    pub fn name(self) -> &'static str {
        ["put", "get", "atomic", "send", "rendezvous"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Put, Self::Get, Self::Atomic, Self::Send, Self::Rendezvous];
        all.into_iter().find(|each| each.name().eq_ignore_ascii_case(name.trim()))
    }
}

/// One operation at one length.
#[derive(Clone, Copy)]
pub struct Workload {
    pub operation: Operation,
    pub len: usize,
}

/// Does `count` operations that end in a local id, with `window` outstanding.
fn by_ids(
    pair: &mut Pair,
    count: u64,
    window: usize,
    post: impl Fn(&mut Pair) -> Outcome,
) -> Outcome {
    let window = count.min(window as u64);
    (0..window).try_for_each(|_| post(pair))?;
    (window..count).try_for_each(|_| pair.await_id(PHOTON_PROBE_EVQ).and_then(|()| post(pair)))?;
    (0..window).try_for_each(|_| pair.await_id(PHOTON_PROBE_EVQ))
}

/// Likewise for operations that have a request.
fn by_requests(
    pair: &mut Pair,
    count: u64,
    window: usize,
    post: impl Fn(&mut Pair) -> Outcome<photon_rid>,
) -> Outcome {
    let mut outstanding = VecDeque::new();
    for _ in 1..count {
        outstanding.push_back(post(pair)?);
        if outstanding.len() == window {
            outstanding.pop_front().into_iter().try_for_each(|oldest| pair.wait(oldest))?;
        }
    }
    let last = post(pair)?;
    outstanding.into_iter().chain([last]).try_for_each(|request| pair.wait(request))
}

impl Workload {
    /// The target of these only polls, as a program's does when it has nothing else to do.
    fn is_one_sided(self) -> bool {
        matches!(self.operation, Operation::Get | Operation::Atomic)
    }

    fn initiate(self, pair: &mut Pair, count: u64, window: usize) -> Outcome {
        match self.operation {
            Operation::Put => {
                by_ids(pair, count, window, |pair| pair.put(self.len, PHOTON_REQ_NIL))
            }
            Operation::Get => by_ids(pair, count, window, |pair| pair.get(self.len)),
            Operation::Atomic => by_ids(pair, count, window, |pair| pair.add(self.len)),
            Operation::Send => by_requests(pair, count, window, |pair| pair.send(self.len)),
            Operation::Rendezvous => by_requests(pair, count, window, |pair| pair.offer(self.len)),
        }?;
        if self.is_one_sided() { pair.put(0, PHOTON_REQ_PWC_NO_LCE) } else { Ok(()) }
    }

    fn respond(self, pair: &mut Pair, count: u64, window: usize) -> Outcome {
        match self.operation {
            Operation::Put => (0..count).try_for_each(|_| pair.await_id(PHOTON_PROBE_LEDGER)),
            Operation::Get | Operation::Atomic => pair.await_id(PHOTON_PROBE_LEDGER),
            Operation::Send => (0..count).try_for_each(|_| pair.receive()),
            Operation::Rendezvous => {
                by_requests(pair, count, window, |pair| pair.take_offer(self.len))
            }
        }
    }

    /// Seconds for each operation of a stream with `window` outstanding.
    pub fn time_stream(self, pair: &mut Pair, window: usize, time: Duration) -> Outcome<f64> {
        let side = if pair.leads { Self::initiate } else { Self::respond };
        measure(pair, time, |pair, count| side(self, pair, count, window))
    }

    /// Seconds for one operation alone.
    pub fn time_alone(self, pair: &mut Pair, time: Duration) -> Outcome<f64> {
        if self.is_one_sided() {
            return self.time_stream(pair, 1, time);
        }
        let round_trip = |pair: &mut Pair| match pair.leads {
            true => self.initiate(pair, 1, 1).and_then(|()| self.respond(pair, 1, 1)),
            false => self.respond(pair, 1, 1).and_then(|()| self.initiate(pair, 1, 1)),
        };
        measure(pair, time, |pair, count| (0..count).try_for_each(|_| round_trip(pair)))
            .map(|both| both / 2.0)
    }
}

/// The median time for each of the repetitions that both ranks `run`. The leader's clock counts.
fn measure(
    pair: &mut Pair,
    time: Duration,
    run: impl Fn(&mut Pair, u64) -> Outcome,
) -> Outcome<f64> {
    let mut round = |count| {
        let start = Instant::now();
        run(pair, count)?;
        pair.swap(0_u8)?;
        pair.swap(start.elapsed().as_secs_f64()).map(|[leaders, _]| leaders)
    };
    // Two long rounds in a row settle the count, so that one stall does not.
    let (mut count, mut long_rounds) = (1, 0);
    while long_rounds < 2 {
        let is_long = round(count)? >= time.as_secs_f64() / (2 * ROUNDS) as f64;
        (count, long_rounds) = if is_long { (count, long_rounds + 1) } else { (2 * count, 0) };
    }
    let mut times = (0..ROUNDS).map(|_| round(count)).collect::<Outcome<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[ROUNDS / 2] / count as f64)
}
