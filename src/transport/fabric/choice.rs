//! Which of the providers and domains that libfabric offers a rank may use, and in what order.

use std::fs;
use std::path::PathBuf;

use super::info::ProviderInfo;
use crate::sys::interfaces::{Filter, Interface};
use crate::sys::ports::Ports;
use crate::transport::Locality;
use crate::transport::adapter::USUAL_BUFFER;

/// Where Linux lists RDMA devices, and Slingshot's and Aries' adapters.
const RDMA_DEVICES: &str = "/sys/class/infiniband";
const NATIVE_DEVICES: [&str; 2] = ["/sys/class/cxi", "/sys/class/gni"];

fn devices_in(class: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(class).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// Whether a hardware provider could find anything. Loading libfabric to ask can take 0.2 s.
pub fn host_has_an_adapter() -> bool {
    host_has_a_native_adapter() || devices_in(RDMA_DEVICES).next().is_some()
}

/// Whether the host is on a fabric that its own provider serves better than verbs does. Verbs on
/// Omni-Path is the kernel's work, and on Slingshot it is a software or a storage device.
pub fn host_has_a_native_adapter() -> bool {
    let is_omni_path = |name: String| {
        let driver = fs::read_link(format!("{RDMA_DEVICES}/{name}/device/driver"));
        driver.is_ok_and(|driver| driver.ends_with("hfi1"))
    };
    NATIVE_DEVICES.into_iter().flat_map(devices_in).next().is_some()
        || devices_in(RDMA_DEVICES).any(is_omni_path)
}

impl ProviderInfo {
    /// Its adapter's directory under `/sys`.
    fn device_directory(&self) -> PathBuf {
        let class = if self.provider == "cxi" { "cxi" } else { "infiniband" };
        format!("class/{class}/{}/device", self.domain.trim_end_matches("-rdm")).into()
    }

    fn is_local(&self) -> bool {
        self.core() == "shm" || self.address.is_some_and(|address| address.is_loopback())
    }
}

/// What the choice depends on.
pub struct Criteria<'a> {
    /// A provider that runs on the processor will do.
    pub allows_software: bool,
    /// The `verbs` transport is still to be tried, and does better than that provider.
    pub precedes_verbs: bool,
    /// Some rank is on another host.
    pub is_spread: bool,
    /// The peers may be given keys.
    pub are_trusted: bool,
    /// The most domains to open.
    pub rails: usize,
    /// The interface that the program would like.
    pub interface: &'a str,
    /// The local addresses that a provider's sockets may use.
    pub filter: &'a Filter,
    pub host: &'a [Interface],
    pub locality: &'a Locality,
    /// The ports that a provider may listen on.
    pub ports: &'a Ports,
    /// The port of `PHOTON_ROOT`, which is taken only if no other is free.
    pub root_port: Option<u16>,
}

impl Criteria<'_> {
    /// Why `offer` cannot be used, and the remedy.
    pub fn obstacle(&self, offer: &ProviderInfo) -> Option<(&'static str, &'static str)> {
        let is_allowed = offer.address.is_none_or(|address| self.filter.allows(address, self.host));
        if offer.longest_message < USUAL_BUFFER || offer.key_size > size_of::<u64>() {
            Some(("its messages are too short or its keys too long", "use another provider"))
        } else if self.precedes_verbs && offer.core() == "verbs" {
            Some(("the verbs transport is preferred", "set PHOTON_TRANSPORT=fabric"))
        } else if offer.is_hardware() {
            None
        } else if !is_allowed {
            Some(("PHOTON_TCP_INTERFACE leaves it out", "add it there, or unset that"))
        } else if self.is_spread && offer.is_local() {
            Some(("it reaches no other host", "use another provider or interface"))
        } else if !self.allows_software {
            Some(("a software provider is not chosen automatically", "set PHOTON_TRANSPORT=fabric"))
        } else {
            None
        }
    }

    /// Sorts the better first. Equals are left in libfabric's order, except that the best adapters
    /// of one fabric are shared out among the ranks of the host.
    pub fn sort<T>(&self, offers: &mut [(ProviderInfo, T)]) {
        let order = |offer: &_| (self.obstacle(offer).is_some(), self.rank(offer));
        offers.sort_by_key(|(offer, _)| order(offer));
        let Some(best) = offers.first().map(|(it, _)| it.clone()).filter(|it| it.is_hardware())
        else {
            return;
        };
        let mut equals = 0;
        for position in 0..offers.len() {
            let offer = &offers[position].0;
            // A provider lists a domain once for each set of limits, and the first is its best.
            if offer.is_on_fabric_of(&best)
                && order(offer) == order(&best)
                && offers[..equals].iter().all(|(earlier, _)| earlier.domain != offer.domain)
            {
                offers[equals..=position].rotate_right(1);
                equals += 1;
            }
        }
        self.locality.sort(&mut offers[..equals], |(offer, _)| offer.device_directory());
    }

    fn rank(&self, offer: &ProviderInfo) -> impl Ord + use<> {
        // A job that is all on one host listens on loopback.
        let is_needlessly_public = !self.is_spread && !offer.is_hardware() && !offer.is_local();
        let is_named = offer.is_on(self.interface, self.host);
        let is_ipv6 = offer.address.is_some_and(|address| address.is_ipv6());
        (!offer.is_native(), !offer.is_hardware(), is_needlessly_public, !is_named, is_ipv6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::host::Processors;
    use crate::sys::interfaces::Selector;

    const SOFTWARE: [(&str, &str); 5] = [
        ("tcp;ofi_rxm", "2001:db8::1"),
        ("tcp;ofi_rxm", "192.0.2.1"),
        ("tcp;ofi_rxm", "198.51.100.1"),
        ("tcp;ofi_rxm", "127.0.0.1"),
        ("shm", ""),
    ];

    fn with_criteria<T>(allowed: &[&str], act: impl FnOnce(Criteria<'_>) -> T) -> T {
        let host = [("lo", "127.0.0.1/8"), ("eth0", "192.0.2.1/24"), ("ib0", "198.51.100.1/24")]
            .map(|(name, net)| Interface { name: name.into(), net: net.parse().unwrap() });
        let filter = Filter(allowed.iter().filter_map(|text| Selector::parse(text)).collect());
        act(Criteria {
            allows_software: true,
            precedes_verbs: false,
            is_spread: true,
            are_trusted: true,
            rails: 1,
            interface: "",
            filter: &filter,
            host: &host,
            locality: &Locality::alone(),
            ports: &Ports::default(),
            root_port: None,
        })
    }

    fn best(
        offers: &[(&str, &str)],
        adjust: impl FnOnce(&mut Criteria<'_>),
        allowed: &[&str],
    ) -> Option<String> {
        let offers = offers.iter().map(|&(provider, address)| ProviderInfo {
            provider: provider.into(),
            address: address.parse().ok(),
            longest_message: USUAL_BUFFER,
            ..ProviderInfo::default()
        });
        let mut offers = Vec::from_iter(offers.map(|offer| (offer, ())));
        let best = with_criteria(allowed, |mut criteria| {
            adjust(&mut criteria);
            criteria.sort(&mut offers);
            Some(offers.remove(0).0).filter(|best| criteria.obstacle(best).is_none())
        })?;
        Some(best.address.map_or(best.provider, |address| address.to_string()))
    }

    #[test]
    fn hardware_comes_first_and_is_all_that_is_chosen_unasked() {
        let all = [&SOFTWARE[..], &[("efa", "")]].concat();
        assert_eq!(best(&all, |_| (), &[]).unwrap(), "efa");
        assert_eq!(best(&all, |it| it.allows_software = false, &["lo"]).unwrap(), "efa");
        assert_eq!(best(&SOFTWARE, |it| it.allows_software = false, &[]), None);
    }

    #[test]
    fn a_native_provider_comes_before_verbs() {
        let all = [("verbs;ofi_rxm", ""), ("cxi", "")];
        assert_eq!(best(&all, |_| (), &[]).unwrap(), "cxi");
        assert_eq!(best(&all[..1], |_| (), &[]).unwrap(), "verbs;ofi_rxm");
        assert_eq!(best(&all[..1], |it| it.precedes_verbs = true, &[]), None);
    }

    #[test]
    fn ranks_spread_over_the_adapters_of_one_fabric_and_keep_off_another() {
        let offers = [("a", "mlx5_0"), ("a", "mlx5_0"), ("storage", "mlx5_1"), ("a", "mlx5_2")];
        let chosen = |earlier| {
            let locality =
                Locality::new(vec![Processors::allowed(); earlier], Processors::allowed());
            let mut offers = offers.map(|(fabric, domain)| {
                let (provider, longest_message) = ("verbs;ofi_rxm".into(), USUAL_BUFFER);
                let (fabric, domain) = (fabric.into(), format!("absent-{domain}"));
                (
                    ProviderInfo {
                        provider,
                        fabric,
                        domain,
                        longest_message,
                        ..Default::default()
                    },
                    (),
                )
            });
            with_criteria(&[], |it| Criteria { locality: &locality, ..it }.sort(&mut offers));
            offers[0].0.domain.clone()
        };
        assert_eq!([0, 1, 2].map(chosen), ["absent-mlx5_0", "absent-mlx5_2", "absent-mlx5_0"]);
    }

    #[test]
    fn the_configs_interface_is_a_preference_and_the_environments_a_rule() {
        assert_eq!(best(&SOFTWARE, |it| it.interface = "ib0", &[]).unwrap(), "198.51.100.1");
        assert_eq!(best(&SOFTWARE, |it| it.interface = "absent0", &[]).unwrap(), "192.0.2.1");
        assert_eq!(best(&SOFTWARE, |it| it.interface = "ib0", &["eth0"]).unwrap(), "192.0.2.1");
        assert_eq!(best(&SOFTWARE, |_| (), &["lo"]), None);
    }

    #[test]
    fn a_job_on_one_host_keeps_to_loopback() {
        let on_one_host = |it: &mut Criteria<'_>| (it.is_spread, it.interface) = (false, "ib0");
        assert_eq!(best(&SOFTWARE, on_one_host, &[]).unwrap(), "127.0.0.1");
    }
}
