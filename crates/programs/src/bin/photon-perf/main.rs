//! `photon-perf`: measures latency, bandwidth and message rate between two ranks of a job.

mod calls;
mod options;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use calls::{Job, Outcome, Pair};
use options::{HELP, Options, Request};
use workload::Workload;

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let outcome = match options::parse(words) {
        Ok(Request::Help) => print(HELP.trim_end()),
        Ok(Request::Version) => print(concat!("photon-perf ", env!("CARGO_PKG_VERSION"))),
        Ok(Request::Measure(options)) => run(&options),
        Err(mistake) => return complain(&mistake, BAD_USAGE.into()),
    };
    outcome.map_or_else(|reason| complain(&reason, ExitCode::FAILURE), |()| ExitCode::SUCCESS)
}

fn run(options: &Options) -> Outcome {
    let job = Job::join()?;
    let ranks = [0, options.peer.unwrap_or(job.size - 1).max(1)];
    if ranks[1] >= job.size {
        return Err(format!(
            "this job has no rank {}; try: photon-run -n {} photon-perf",
            ranks[1],
            ranks[1] + 1
        ));
    }
    if ranks.contains(&job.rank) {
        let longest = options.sizes.iter().copied().max().unwrap_or(1);
        report(&mut job.pair(ranks, longest, options.pool)?, options)?;
    }
    job.barrier()
}

fn report(pair: &mut Pair, options: &Options) -> Outcome {
    let leads = pair.leads;
    let row = |[transport, operation, bytes, latency, bandwidth, rate]: [&str; 6]| match options.csv
    {
        _ if !leads => Ok(()),
        true => print(&[transport, operation, bytes, latency, bandwidth, rate].join(",")),
        false => print(&format!(
            "{transport:<10}{operation:<11}{bytes:>10}{latency:>13}{bandwidth:>11}{rate:>16}"
        )),
    };
    row(["transport", "operation", "bytes", "latency_us", "MB_per_s", "messages_per_s"])?;
    let transport = pair.transport()?;
    for &operation in &options.operations {
        for &len in &options.sizes {
            let workload = Workload { operation, len };
            let latency = format!("{:.3}", 1e6 * workload.time_alone(pair, options.time)?);
            let rate = workload.time_stream(pair, options.window, options.time)?.recip();
            let bandwidth = format!("{:.1}", rate * len as f64 / 1e6);
            row([
                &transport,
                operation.name(),
                &len.to_string(),
                &latency,
                &bandwidth,
                &format!("{rate:.0}"),
            ])?;
        }
    }
    Ok(())
}

fn print(line: &str) -> Outcome {
    writeln!(io::stdout(), "{line}")
        .map_err(|error| format!("cannot write to standard output: {error}"))
}

fn complain(reason: &str, status: ExitCode) -> ExitCode {
    // There is nowhere left to report a failure to write this.
    let _ = io::stderr().write_all(format!("photon-perf: {reason}\n").as_bytes());
    status
}
