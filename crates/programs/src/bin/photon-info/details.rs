//! The sections of `--check`'s text that follow the paths: hosts, placement and speed.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use serde_json::Value;

use crate::report::{Report, count};
use crate::speed::BLOCK;

/// The most hosts that a line names, kinds of host that are shown, and speeds.
const MOST_NAMED: usize = 3;
const MOST_KINDS: usize = 8;
const MOST_SPEEDS: usize = 16;

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// The members of `object` that have a value, each after its label.
fn facts(object: &Value, members: &[(&str, &str)]) -> String {
    let has_value = |(member, _): &&(&str, &str)| !object[member].is_null() && object[member] != "";
    let fact = |(member, label): &(&str, &str)| format!("{label}{}", text(&object[member]));
    Vec::from_iter(members.iter().filter(has_value).map(fact)).join(", ")
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

impl Report {
    pub fn write_details(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if !self.settings.is_empty() {
            let settings = self.settings.iter().map(|(name, value)| format!("{name}={value}"));
            writeln!(out, "Settings of rank 0\n  {}", Vec::from_iter(settings).join(" "))?;
        }
        self.write_machines(out)?;
        self.write_placement(out)?;
        self.write_speeds(out)
    }

    fn write_machines(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if !self.machines.is_empty() {
            writeln!(out, "Hosts")?;
        }
        for machine in self.machines.iter().take(MOST_KINDS) {
            let hosts = items(&machine["hosts"]);
            let mut names = Vec::from_iter(hosts.iter().take(MOST_NAMED).map(text)).join(", ");
            if hosts.len() > MOST_NAMED {
                names += &format!(" and {} more", hosts.len() - MOST_NAMED);
            }
            let system = facts(machine, &[("processor", ""), ("kernel", "Linux ")]);
            let limit = machine["locked_memory"].as_u64();
            let limit = limit.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
            writeln!(out, "  {names}: {system}, locked memory {limit}")?;
            for rail in items(&machine["rails"]) {
                let members = [
                    ("device", ""),
                    ("link", ""),
                    ("mtu", "MTU "),
                    ("numa_node", "NUMA node "),
                    ("slot", "slot "),
                    ("firmware", "firmware "),
                    ("why", "not usable: "),
                ];
                writeln!(out, "    {:8}{}", text(&rail["transport"]), facts(rail, &members))?;
            }
        }
        match self.machines.len().saturating_sub(MOST_KINDS) {
            0 => Ok(()),
            more => writeln!(out, "  --json lists {}.", count(more, "further kind")),
        }
    }

    fn write_placement(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if self.ranks.is_empty() {
            return Ok(());
        }
        writeln!(out, "Placement")?;
        let members = [
            ("processors", "processors "),
            ("numa_nodes", "NUMA node "),
            ("quota", "processor quota "),
            ("device", "device "),
            ("address", "address "),
        ];
        if self.is_complete() {
            let mut ranks = self.ranks.iter().enumerate();
            return ranks.try_for_each(|(rank, it)| {
                writeln!(out, "  rank {rank}: {}", facts(it, &members))
            });
        }
        let mut totals = BTreeMap::new();
        self.ranks
            .iter()
            .for_each(|rank| *totals.entry(facts(rank, &members[1..4])).or_default() += 1);
        totals
            .into_iter()
            .try_for_each(|(facts, total)| writeln!(out, "  {}: {facts}", count(total, "rank")))
    }

    /// Of many pairs, it shows the slowest and the fastest.
    fn write_speeds(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let figure = |speed: &Value, member| speed[member].as_f64().unwrap_or_default();
        let mut speeds =
            Vec::from_iter(self.speeds.iter().filter(|speed| speed["error"].is_null()));
        if speeds.is_empty() {
            return Ok(());
        }
        writeln!(out, "Speed: an 8-byte put one way, and streams of {} KiB", BLOCK >> 10)?;
        if speeds.len() > MOST_SPEEDS {
            writeln!(out, "  The slowest of {} pairs, and then the fastest:", speeds.len())?;
            speeds.sort_by(|a, b| figure(a, "put_mb_per_s").total_cmp(&figure(b, "put_mb_per_s")));
            speeds.drain(MOST_SPEEDS - 1..speeds.len() - 1);
        }
        for speed in speeds {
            let [from, to] = [0, 1].map(|end| {
                let rank = speed["ranks"][end].as_u64().unwrap_or_default() as usize;
                format!(
                    "rank {rank} on {} ({})",
                    self.hosts[rank],
                    text(&self.ranks[rank]["device"])
                )
            });
            let [latency, put, get] =
                ["latency_us", "put_mb_per_s", "get_mb_per_s"].map(|it| figure(speed, it));
            let path = text(&speed["path"]);
            writeln!(
                out,
                "  {from} to {to} over {path}: {latency:.2} us, put {put:.0} MB/s, get {get:.0} MB/s"
            )?;
        }
        Ok(())
    }
}
