//! What `--check` found.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use photon::Rank;
use serde_json::{Value, json};

use crate::plan::LARGEST_COMPLETE;
use crate::{Document, VERSION};

/// One broken host fails many pairs, all for the same reason.
const MOST_FAILURES_SHOWN: usize = 20;

/// Two ranks that were tried.
pub struct Pair {
    /// The one that made the transfers, and its partner.
    pub ranks: [Rank; 2],
    /// The transport, if they connected.
    pub path: Option<String>,
    pub error: Option<String>,
}

impl Pair {
    fn label(&self) -> &str {
        self.path.as_deref().filter(|_| self.error.is_none()).unwrap_or("FAILED")
    }
}

/// The results of a whole job.
#[derive(Default)]
pub struct Report {
    /// The name of each rank's host.
    pub hosts: Vec<String>,
    pub pairs: Vec<Pair>,
    /// Those that rank 0 has been given, by name.
    pub settings: BTreeMap<&'static str, String>,
    /// These three are as the JSON has them.
    pub ranks: Vec<Value>,
    pub machines: Vec<Value>,
    pub speeds: Vec<Value>,
}

impl Report {
    /// The pairs that failed, and why.
    pub fn failures(&self) -> impl Iterator<Item = (&Pair, &String)> {
        self.pairs.iter().filter_map(|pair| Some((pair, pair.error.as_ref()?)))
    }

    pub fn is_complete(&self) -> bool {
        self.hosts.len() <= LARGEST_COMPLETE as usize
    }

    /// A line for each rank, with its partners by path.
    fn write_ranks(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut partners = vec![BTreeMap::<_, BTreeSet<_>>::new(); self.hosts.len()];
        for pair @ &Pair { ranks: [a, b], .. } in &self.pairs {
            for (rank, peer) in [(a, b), (b, a)] {
                partners[rank as usize].entry(pair.label()).or_default().insert(peer);
            }
        }
        for (rank, (host, partners)) in self.hosts.iter().zip(partners).enumerate() {
            let paths = partners.iter().map(|(label, peers)| format!("{label} to {}", runs(peers)));
            writeln!(out, "  rank {rank} on {host}: {}", paths.collect::<Vec<_>>().join("; "))?;
        }
        Ok(())
    }

    fn write_totals(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut totals = BTreeMap::new();
        self.pairs.iter().for_each(|pair| *totals.entry(pair.label()).or_default() += 1);
        for (label, total) in totals {
            writeln!(out, "  {label}: {}", count(total, "pair"))?;
        }
        writeln!(out, "  Each rank tried those 1, 2, 4... ranks on. --json lists the pairs.")
    }

    fn write_verdict(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (Pair { ranks, path, .. }, error) in self.failures().take(MOST_FAILURES_SHOWN) {
            let [a, b] = ranks.map(|rank| format!("rank {rank} on {}", self.hosts[rank as usize]));
            let over = path.as_ref().map(|path| format!(" over {path}")).unwrap_or_default();
            writeln!(out, "From {a} to {b}{over}: {error}")?;
        }
        match (self.failures().count(), self.pairs.len()) {
            (0, _) if self.hosts.len() == 1 => {
                writeln!(out, "The only rank reached itself. Use a launcher to check more.")
            }
            (0, 1) => writeln!(out, "The pair moved its data intact."),
            (0, all) => writeln!(out, "All {all} pairs moved their data intact."),
            (failed, all) => writeln!(out, "{failed} of {} failed.", count(all, "pair")),
        }
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Numbers as in `0-3,6`.
pub fn runs(ranks: &BTreeSet<Rank>) -> String {
    let ranks: Vec<_> = ranks.iter().collect();
    let runs = ranks.chunk_by(|&a, &b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = self.hosts.iter().collect::<BTreeSet<_>>().len();
        let (ranks, hosts) = (count(self.hosts.len(), "rank"), count(hosts, "host"));
        writeln!(out, "Photon {VERSION}: {ranks} on {hosts}")?;
        if self.is_complete() { self.write_ranks(out) } else { self.write_totals(out) }?;
        self.write_details(out)?;
        self.write_verdict(out)
    }
}

impl Document for Report {
    fn to_json(&self) -> Value {
        let pair =
            |pair: &Pair| json!({ "ranks": pair.ranks, "path": pair.path, "error": pair.error });
        json!({
            "version": VERSION,
            "ok": self.failures().count() == 0,
            "all_pairs": self.is_complete(),
            "hosts": self.hosts,
            "pairs": self.pairs.iter().map(pair).collect::<Value>(),
            "settings": self.settings,
            "ranks": self.ranks,
            "machines": self.machines,
            "speeds": self.speeds,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::partners;

    /// A job with two ranks on each host, in which nothing reaches rank 3.
    fn report(size: u32) -> Report {
        let pair = |a: Rank, b: Rank| Pair {
            ranks: [a, b],
            path: Some(if a / 2 == b / 2 { "shm" } else { "tcp" }.into()),
            error: (a == 3 || b == 3).then(|| "no answer".into()),
        };
        let pairs = |a| partners(a, size).into_iter().map(move |(_, b)| pair(a, b));
        Report {
            hosts: (0..size).map(|rank| format!("node{}", rank / 2)).collect(),
            pairs: (0..size).flat_map(pairs).collect(),
            ..Report::default()
        }
    }

    #[test]
    fn a_small_job_shows_each_pair_and_each_failure() {
        let text = report(6).to_string();
        for line in [
            "  rank 0 on node0: FAILED to 3; shm to 1; tcp to 2,4-5",
            "From rank 2 on node1 to rank 3 on node1 over shm: no answer",
            "5 of 15 pairs failed.",
        ] {
            assert!(text.lines().any(|shown| shown == line), "{text}");
        }
        assert_eq!(report(6).to_json()["ok"], false);
    }

    #[test]
    fn a_large_job_fits_a_screen() {
        let text = report(5000).to_string();
        assert!(
            text.lines().count() < 30 && text.ends_with("24 of 60000 pairs failed.\n"),
            "{text}"
        );
    }
}
