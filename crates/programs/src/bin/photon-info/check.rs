//! `--check`: moves data between pairs of ranks, and gathers what became of it.
//!
//! The results travel through a start-up exchange of our own, so they arrive even from a rank that
//! no transport reaches.

use std::fs::File;
use std::process::ExitCode;
use std::time::Duration;

use photon::Rank;
use photon::internals::bootstrap::{self, Exchange, Method, agree};
use photon::internals::log::{self, Level};
use photon::internals::{Context, Destination, Settings, SetupError, VARIABLES};
use serde_json::{Value, from_value, json};

use crate::job::{Direction, Job, Window};
use crate::report::{Pair, Report};
use crate::{Format, complain, host, placement, plan, speed};

/// Transports move short, medium and long data in different ways.
const LENGTHS: [usize; 3] = [8, 4000, 100_000];

/// The memory that a rank sets aside for each partner, at either end.
const SLOT: usize = LENGTHS[0] + LENGTHS[1] + LENGTHS[2];

/// Collective. Rank 0 prints the report, and every rank gives the verdict.
pub fn run(format: Format) -> Result<ExitCode, SetupError> {
    // Opening an exchange briefly takes a descriptor more than it keeps. A rank that had none left
    // after joining would wait out our long timeout, and report nothing.
    let spare_descriptor = File::open("/");
    let mut job = match Job::join() {
        Ok(job) => job,
        // The library has said why.
        Err(_) if log::enabled(Level::Error) => return Ok(ExitCode::FAILURE),
        Err(reason) => return Ok(complain(&reason, ExitCode::FAILURE)),
    };
    let (mut settings, _) = Settings::from_env();
    let timeout = settings.timeout;
    // Those who finish at once must outwait a rank whose every partner times out.
    settings.timeout *= plan::LARGEST_COMPLETE;
    drop(spare_descriptor);
    let exchange = &mut *bootstrap::open(Method::Tcp, None, &settings)?;

    let pairs = try_partners(&mut job, exchange, timeout)?;
    let mut report = Report::default();
    for (rank, entry) in (0..).zip(gather(exchange, &json!([placement::of_rank(&job), pairs]))?) {
        let (place, pairs): (Value, Vec<Outcome>) =
            from_value(entry).cannot("read a rank's results")?;
        report.hosts.push(place["host"].as_str().unwrap_or_default().into());
        report.ranks.push(place);
        let pair = |(peer, path, error)| Pair { ranks: [rank, peer], path, error };
        report.pairs.extend(pairs.into_iter().map(pair));
    }
    add_details(&mut report, &mut job, exchange, &Settings { timeout, ..settings })?;

    // Launchers end a job at its first failure, so no rank leaves before the report is out.
    let printed = if exchange.rank() == 0 { format.print(&report) } else { Ok(()) };
    agree(exchange, printed)?;
    drop(job);
    // Otherwise mpiexec takes our status for a crash, and adds its own words to the report.
    bootstrap::leave_launcher();
    Ok(if report.failures().count() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Describes the hosts, and times the paths between them unless a pair has failed. Collective.
fn add_details(
    report: &mut Report,
    job: &mut Job,
    exchange: &mut dyn Exchange,
    settings: &Settings,
) -> Result<(), SetupError> {
    let hosts = plan::by_host(&report.hosts);
    let devices =
        Vec::from_iter(report.ranks.iter().map(|it| it["device"].as_str().unwrap_or_default()));
    let turns =
        if report.failures().count() == 0 { plan::turns(&hosts, &devices) } else { Vec::new() };
    let speeds = speed::measure(job, exchange, &turns, settings.timeout)?;

    let use_network =
        report.pairs.iter().any(|pair| !matches!(pair.path.as_deref(), Some("shm" | "self")));
    let machine = hosts.iter().find(|ranks| ranks[0] == exchange.rank()).map(|ranks| {
        let used = Vec::from_iter(ranks.iter().map(|&rank| devices[rank as usize]));
        placement::of_host(settings, use_network, &used)
    });
    let mut kinds = Vec::<(Value, Vec<&String>)>::new();
    for (host, entry) in report.hosts.iter().zip(gather(exchange, &json!([machine, speeds]))?) {
        let (machine, speeds): (Value, Vec<Value>) =
            from_value(entry).cannot("read a rank's details")?;
        report.speeds.extend(speeds);
        match kinds.iter_mut().find(|(kind, _)| *kind == machine) {
            Some((_, alike)) => alike.push(host),
            None if machine.is_null() => {}
            None => kinds.push((machine, vec![host])),
        }
    }
    for (mut machine, alike) in kinds {
        machine["hosts"] = json!(alike);
        report.machines.push(machine);
    }
    for speed in report.speeds.iter().filter(|speed| !speed["error"].is_null()) {
        let failure = from_value(json!([speed["ranks"], speed["path"], speed["error"]]));
        let (ranks, path, error) = failure.cannot("read a rank's details")?;
        let failed = Pair { ranks, path, error };
        report.pairs.retain(|pair| !pair.ranks.iter().all(|rank| failed.ranks.contains(rank)));
        report.pairs.push(failed);
    }
    report.settings = VARIABLES.iter().filter_map(|it| Some((it.name, host::value(it)?))).collect();
    Ok(())
}

/// A partner, the path to it if there is one, and what went wrong.
type Outcome = (Rank, Option<String>, Option<String>);

fn try_partners(
    job: &mut Job,
    exchange: &mut dyn Exchange,
    timeout: Duration,
) -> Result<Vec<Outcome>, SetupError> {
    let (rank, size) = (exchange.rank(), exchange.size());
    // Partners work on the first half. The second is our end of each transfer.
    let half = plan::distances(size).len() * SLOT;
    let memory = Destination::from(pattern(rank, 0, 2 * half).leak());
    let window = agree(exchange, job.expose(memory).map_err(SetupError))?;
    let windows: Vec<Window> =
        from_value(gather(exchange, &json!(window))?.into()).cannot("read the ranks' keys")?;

    let partners = plan::partners(rank, size);
    // Connections that will time out do so together.
    partners.iter().for_each(|&(_, peer)| job.approach(peer));
    let try_partner = |(index, peer): (usize, Rank)| {
        let path = match job.path(peer) {
            Ok(path) => path,
            Err(error) => return (peer, None, Some(error)),
        };
        let transfer = |direction, offset, bytes: &[u8]| {
            let local = memory.part(half + offset, bytes.len());
            local.copy_from(bytes.into());
            job.transfer(direction, local, (peer, windows[peer as usize], offset), timeout)?;
            Ok(local.as_source().to_vec())
        };
        (peer, Some(path), verify(peer, index * SLOT, transfer).err())
    };
    Ok(partners.into_iter().map(try_partner).collect())
}

/// Reads the slot at `offset` of `peer`, overwrites it, and reads it again. `transfer` takes what
/// our end holds beforehand, and gives what it holds afterwards.
fn verify(
    peer: Rank,
    mut offset: usize,
    mut transfer: impl FnMut(Direction, usize, &[u8]) -> Result<Vec<u8>, String>,
) -> Result<(), String> {
    for len in LENGTHS {
        let theirs = pattern(peer, offset, len);
        let ours: Vec<_> = theirs.iter().map(|byte| !byte).collect();
        if transfer(Direction::Get, offset, &ours)? != theirs {
            return Err(format!("a get of {len} bytes brought wrong data"));
        }
        transfer(Direction::Put, offset, &ours)?;
        if transfer(Direction::Get, offset, &theirs)? != ours {
            return Err(format!("a put of {len} bytes left wrong data"));
        }
        offset += len;
    }
    Ok(())
}

/// What `owner`'s memory holds at first. Data from the wrong rank or the wrong place differs.
fn pattern(owner: Rank, offset: usize, len: usize) -> Vec<u8> {
    const SCRAMBLER: u64 = 0x9e37_79b9_7f4a_7c15;
    let byte = |at| (u64::from(owner) << 32 | at as u64).wrapping_mul(SCRAMBLER).to_be_bytes()[0];
    (offset..offset + len).map(byte).collect()
}

/// Every rank's value, whatever their lengths. Collective.
pub fn gather(exchange: &mut dyn Exchange, ours: &Value) -> Result<Vec<Value>, SetupError> {
    let mut text = ours.to_string().into_bytes();
    let lengths = exchange.allgather(&(text.len() as u32).to_le_bytes())?;
    let lengths = lengths.as_chunks().0.iter().map(|&len| u32::from_le_bytes(len) as usize);
    text.resize(lengths.fold(text.len(), usize::max), b' ');
    let all = exchange.allgather(&text)?;
    let values: Result<_, _> = all.chunks(text.len()).map(serde_json::from_slice).collect();
    values.cannot("read what the other ranks sent")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Verifies the memory of `owner` as if it were rank 1's, losing the last byte of long puts.
    fn verify_with(owner: Rank, loses: bool) -> Result<(), String> {
        let mut memory = pattern(owner, 0, 2 * SLOT);
        verify(1, SLOT, |direction, offset, ours| {
            let len = ours.len() - usize::from(loses && ours.len() == LENGTHS[2]);
            if let Direction::Put = direction {
                memory[offset..][..len].copy_from_slice(&ours[..len]);
            }
            Ok(memory[offset..][..ours.len()].to_vec())
        })
    }

    #[test]
    fn wrong_data_is_noticed() {
        assert_eq!(verify_with(1, false), Ok(()));
        assert_eq!(verify_with(2, false), Err("a get of 8 bytes brought wrong data".into()));
        assert_eq!(verify_with(1, true), Err("a put of 100000 bytes left wrong data".into()));
    }
}
