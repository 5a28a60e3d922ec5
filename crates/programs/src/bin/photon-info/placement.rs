//! Where a rank runs, and what its host has.

use std::fs;
use std::path::Path;

use photon::internals::{Finding, Quota, Settings, TransportKind};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::{Value, json};

use crate::job::Job;

/// The text of a file of the kernel's, if it has any.
fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The same for a number, of which -1 means none.
fn number(path: impl AsRef<Path>) -> Option<u32> {
    read(path)?.parse().ok()
}

/// This rank, as the `ranks` member of the JSON has it.
pub fn of_rank(job: &Job) -> Value {
    let affinity = sched_getaffinity(None).unwrap_or_default();
    let processors = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_set(cpu)));
    let used_node = |entry: fs::DirEntry| {
        let node: u32 = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
        processors.iter().any(|cpu| entry.path().join(format!("cpu{cpu}")).exists()).then_some(node)
    };
    let nodes = fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    let (device, address) = job.device().unzip();
    json!({
        "host": rustix::system::uname().nodename().to_string_lossy(),
        "processors": crate::report::runs(&processors.iter().map(|&cpu| cpu as u32).collect()),
        "numa_nodes": crate::report::runs(&nodes.filter_map(used_node).collect()),
        "quota": Quota::of_this_process().processors(),
        "device": device,
        "address": address,
    })
}

/// This host, as the `machines` member of the JSON has it, less the names. It has no addresses, so
/// that hosts which are built alike compare equal. Only ranks that `use_network` list the rails.
pub fn of_host(settings: &Settings, use_network: bool, devices: &[&str]) -> Value {
    let processors = read("/proc/cpuinfo").unwrap_or_default();
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let system = rustix::system::uname();
    let mut findings = if use_network { photon::internals::survey(settings) } else { Vec::new() };
    // libfabric offers many providers for each device, and a host may have many bridges.
    findings.retain(|finding| match (finding.kind, &finding.device) {
        (TransportKind::Shm, _) => false,
        (TransportKind::Tcp, Some(device)) => devices.contains(&first_word(device)),
        (TransportKind::Fabric, Some(_)) => finding.obstacle.is_none(),
        _ => true,
    });
    let mut rails = Vec::from_iter(findings.iter().map(rail));
    rails.dedup();
    json!({
        "kernel": system.release().to_string_lossy(),
        "processor": model.map_or(system.machine().to_string_lossy(), |(_, name)| name.trim().into()),
        "locked_memory": getrlimit(Resource::Memlock).current,
        "rails": rails,
    })
}

fn first_word(text: &str) -> &str {
    text.split(' ').next().unwrap_or_default()
}

fn rail(finding: &Finding) -> Value {
    let described = finding.device.as_deref();
    let name = match finding.kind {
        TransportKind::Fabric => described,
        _ => described.map(first_word),
    };
    let (device, port) = name.map_or(("", ""), |name| name.split_once(':').unwrap_or((name, "")));
    let (directory, link, mtu) = match finding.kind {
        TransportKind::Tcp => {
            let directory = Path::new("/sys/class/net").join(device);
            let speed = number(directory.join("speed")).map(|speed| f64::from(speed) / 1000.0);
            let mtu = number(directory.join("mtu"));
            (directory, speed.map(|speed| format!("{speed} Gb/sec")), mtu)
        }
        _ => {
            let directory = Path::new("/sys/class/infiniband").join(device);
            let of_port = |file| read(directory.join("ports").join(port).join(file));
            let link = of_port("link_layer").zip(of_port("rate"));
            (directory, link.map(|(layer, rate)| format!("{layer} {rate}")), finding.mtu)
        }
    };
    let of_slot = |file| read(directory.join("device").join(file));
    let slot = of_slot("current_link_speed").zip(of_slot("current_link_width"));
    json!({
        "transport": finding.kind.to_string(),
        "device": name,
        "link": link,
        "mtu": mtu,
        "numa_node": number(directory.join("device/numa_node")),
        "slot": slot.map(|(speed, lanes)| format!("{speed} x{lanes}")),
        "firmware": read(directory.join("fw_ver")),
        "why": finding.obstacle.as_ref().map(|obstacle| &obstacle.why),
    })
}
