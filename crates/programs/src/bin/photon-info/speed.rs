//! Timing transfers between hosts, each host with one other at a time.

use std::time::{Duration, Instant};

use photon::Rank;
use photon::internals::bootstrap::{Exchange, agree};
use photon::internals::{Context, Destination, SetupError};
use serde_json::{Value, from_value, json};

use crate::check::gather;
use crate::job::{Direction, Job, Window};

/// The length of a transfer in a stream, and how many are under way, each to a range of its own.
pub const BLOCK: usize = 512 << 10;
const DEPTH: usize = 4;

/// Each figure takes about this long.
const TIME: Duration = Duration::from_millis(100);
const MOST_ROUND_TRIPS: usize = 2000;

/// The remote ids.
const PING: u64 = 1;
const DONE: u64 = 2;

/// Times the pairs of each of the `turns` side by side, while the other ranks sleep. Collective. It
/// gives what this rank has measured, as the `speeds` member of the JSON has it.
pub fn measure(
    job: &mut Job,
    exchange: &mut dyn Exchange,
    turns: &[Vec<[Rank; 2]>],
    timeout: Duration,
) -> Result<Vec<Value>, SetupError> {
    let rank = exchange.rank();
    let takes_part = turns.iter().flatten().any(|pair| pair.contains(&rank));
    let memory = Destination::from(vec![1; if takes_part { DEPTH * BLOCK } else { 0 }].leak());
    let window = takes_part.then(|| job.expose(memory).map_err(SetupError)).transpose();
    let window = json!(agree(exchange, window)?.unwrap_or_default());
    let windows: Vec<Window> =
        from_value(gather(exchange, &window)?.into()).cannot("read the ranks' keys")?;
    let mut speeds = Vec::new();
    for turn in turns {
        if let Some(&ranks @ [from, to]) = turn.iter().find(|pair| pair.contains(&rank)) {
            let peer = if rank == from { to } else { from };
            let mut pair = Pair { job, memory, peer, window: windows[peer as usize], timeout };
            if rank == from {
                let (figures, ended) = (pair.lead(), pair.notify(DONE));
                let figures = figures.and_then(|figures| ended.map(|()| figures));
                let figure = |index: usize| figures.as_ref().ok().map(|all| all[index]);
                speeds.push(json!({
                    "ranks": ranks,
                    "path": job.path(peer).ok(),
                    "latency_us": figure(0),
                    "put_mb_per_s": figure(1),
                    "get_mb_per_s": figure(2),
                    "error": figures.as_ref().err(),
                }));
            } else {
                // The leader reports a failure, since it then gets no answer.
                let _ = pair.follow();
            }
        }
        exchange.allgather(&[0])?;
    }
    Ok(speeds)
}

struct Pair<'a> {
    job: &'a mut Job,
    memory: Destination<'static>,
    peer: Rank,
    window: Window,
    timeout: Duration,
}

impl Pair<'_> {
    fn lead(&mut self) -> Result<[f64; 3], String> {
        // A pair that is not connected yet does that here.
        self.round_trip()?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || (times.len() < MOST_ROUND_TRIPS && start.elapsed() < TIME) {
            times.push(self.round_trip()?);
        }
        times.sort();
        let latency = times[times.len() / 2].as_secs_f64() / 2.0 * 1e6;
        Ok([latency, self.stream(Direction::Put)?, self.stream(Direction::Get)?])
    }

    fn follow(&mut self) -> Result<(), String> {
        while self.job.next_id(self.peer, self.timeout)? == PING {
            self.notify(PING)?;
        }
        Ok(())
    }

    fn notify(&mut self, id: u64) -> Result<(), String> {
        self.job.put_with_id(self.memory.part(0, 8), (self.peer, self.window, 8), id)
    }

    fn round_trip(&mut self) -> Result<Duration, String> {
        let start = Instant::now();
        self.notify(PING)?;
        self.job.next_id(self.peer, self.timeout).map(|_| start.elapsed())
    }

    /// In MB/s. The round trip at the end shows that all has arrived.
    fn stream(&mut self, direction: Direction) -> Result<f64, String> {
        let (start, mut posted) = (Instant::now(), 0);
        while posted < DEPTH || start.elapsed() < TIME {
            if posted >= DEPTH {
                self.job.next_completion(self.peer, self.timeout)?;
            }
            let offset = posted % DEPTH * BLOCK;
            self.job.post(
                direction,
                self.memory.part(offset, BLOCK),
                (self.peer, self.window, offset),
            )?;
            posted += 1;
        }
        (0..DEPTH).try_for_each(|_| self.job.next_completion(self.peer, self.timeout).map(drop))?;
        self.round_trip()?;
        Ok((posted * BLOCK) as f64 / start.elapsed().as_secs_f64() / 1e6)
    }
}
