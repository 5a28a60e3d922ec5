//! Reading `struct photon_config_t`.

use std::ffi::c_int;

use super::types::*;
use crate::bootstrap::{Method, Place, external};
use crate::error::SetupError;
use crate::job::Config as JobConfig;
use crate::job::Limits;
use crate::settings::{FabricPreferences, Preferences, Settings, TransportKind, VerbsPreferences};
use crate::sys::bytes::LazyText;

/// The members that the library uses. Programs leave others unset, so the struct is never read
/// as a whole.
pub struct Config {
    address: c_int,
    nproc: c_int,
    cap: photon_cfg_cap_t,
    comp_order: c_int,
    coll: photon_cfg_coll_iface_t,
    meta_exch: c_int,
    preferences: Preferences,
    /// Read only for the external exchange.
    exch: photon_cfg_exch_t,
}

/// The most that the original allows of its buffers and ledgers.
const LARGEST_BUFFER: u32 = 8192;

const DEFAULT_CAP: photon_cfg_cap_t = photon_cfg_cap_t {
    max_cid_size: -1,
    eager_buf_size: -1,
    pwc_buf_size: -1,
    small_msg_size: -1,
    small_pwc_size: -1,
    ledger_entries: -1,
    max_rd: -1,
    default_rd: -1,
    num_cq: -1,
    use_rcq: -1,
};

fn bad(member: &str, value: c_int, expected: &str) -> SetupError {
    SetupError(format!("the config's {member} is {value}, but must be {expected}"))
}

impl Config {
    /// # Safety
    /// `config` must be null, or as [`read`](Self::read) needs it.
    pub unsafe fn read_or_default(config: *const photon_config_t) -> Self {
        // Zero is the default of every other member.
        let defaults = photon_config_t { cap: DEFAULT_CAP, ..Default::default() };
        // SAFETY: the caller's condition, and the defaults have no strings or callbacks.
        unsafe { Self::read(if config.is_null() { &defaults } else { config }) }
    }

    /// # Safety
    /// `config` must be readable, and its strings until this is dropped. Its callbacks must do what
    /// their names say.
    unsafe fn read(config: *const photon_config_t) -> Self {
        macro_rules! member {
            ($($name:ident).+) => {
                // SAFETY: the caller's condition.
                unsafe { (&raw const (*config).$($name).+).read_unaligned() }
            };
        }
        let meta_exch = member!(meta_exch);
        let count = |value: c_int| value.try_into().unwrap_or(0);
        let (devices, interface) = (member!(ibv.ib_dev), member!(ibv.eth_dev));
        // SAFETY: the caller's condition.
        let (devices, interface) = unsafe { (LazyText::new(devices), LazyText::new(interface)) };
        let fabric = if member!(backend) == PHOTON_BACKEND_FI {
            let (provider, interface) = (member!(fi.provider), member!(fi.eth_dev));
            // SAFETY: the caller's condition.
            unsafe {
                FabricPreferences {
                    provider: LazyText::new(provider),
                    interface: LazyText::new(interface),
                }
            }
        } else {
            FabricPreferences::default()
        };
        let preferences = Preferences {
            fabric,
            backend: match member!(backend) {
                PHOTON_BACKEND_VERBS => Some(TransportKind::Verbs),
                PHOTON_BACKEND_FI => Some(TransportKind::Fabric),
                _ => None,
            },
            verbs: VerbsPreferences {
                devices,
                interface,
                use_manager: member!(ibv.use_cma) != 0,
                completion_queues: count(member!(cap.num_cq)),
            },
        };
        Self {
            preferences,
            address: member!(address),
            nproc: member!(nproc),
            cap: member!(cap),
            comp_order: member!(attr.comp_order),
            coll: member!(coll),
            meta_exch,
            exch: if meta_exch == PHOTON_EXCH_EXTERNAL {
                member!(exch)
            } else {
                Default::default()
            },
        }
    }

    /// The rank and size that it gives, unless it leaves them to the exchange.
    pub fn place(&self) -> Result<Option<Place>, SetupError> {
        match (self.address, self.nproc) {
            (_, 0) => Ok(None),
            (_, nproc @ ..0) => Err(bad("nproc", nproc, "the number of ranks, or 0")),
            (rank, size) if (0..size).contains(&rank) => {
                Ok(Some(Place { rank: rank.cast_unsigned(), size: size.cast_unsigned() }))
            }
            (rank, size) => Err(bad("address", rank, &format!("from 0 to {}", size - 1))),
        }
    }

    pub fn method(&self) -> Result<Method, SetupError> {
        match (self.meta_exch, self.exch.allgather.zip(self.exch.barrier)) {
            (PHOTON_EXCH_TCP, _) => Ok(Method::Tcp),
            (PHOTON_EXCH_MPI, _) => Ok(Method::Mpi),
            (PHOTON_EXCH_PMI, _) => Ok(Method::Pmi),
            (PHOTON_EXCH_EXTERNAL, Some((allgather, _))) => {
                // SAFETY: the condition of `read`.
                Ok(Method::External(unsafe { external::Callbacks::new(allgather) }))
            }
            (PHOTON_EXCH_EXTERNAL, None) => {
                Err(SetupError::new("the external exchange needs exch.allgather and exch.barrier"))
            }
            (other, _) => Err(bad("meta_exch", other, "PHOTON_EXCH_TCP, _MPI, _PMI or _EXTERNAL")),
        }
    }

    pub fn for_job(&self, settings: &Settings) -> Result<JobConfig, SetupError> {
        Ok(JobConfig { limits: self.limits(settings)?, preferences: self.preferences.clone() })
    }

    fn limits(&self, settings: &Settings) -> Result<Limits, SetupError> {
        self.check_unused()?;
        let cap = &self.cap;
        let or = |value: c_int, default: u32| u32::try_from(value).unwrap_or(default);
        let request_slots = Some(or(cap.default_rd, 0)).filter(|&slots| slots > 0).unwrap_or(1024);
        let eager_room = or(cap.eager_buf_size, LARGEST_BUFFER).min(LARGEST_BUFFER);
        Ok(Limits {
            id_len: or(cap.max_cid_size, 8).min(Limits::LONGEST_ID),
            eager_len: (eager_room > 0)
                .then(|| or(cap.small_msg_size, 1024).min(eager_room) as usize),
            packed_len: (or(cap.small_pwc_size, 128) as usize).min(Limits::LONGEST_PACKED),
            requests: match or(cap.max_rd, 1 << 20) {
                // The original's table can double 13 times.
                0 => request_slots.saturating_mul(1 << 13).min(i32::MAX as u32),
                limit => limit,
            },
            unreceived: settings.max_unreceived,
            request_slots,
        })
    }

    /// Refuses the values that the original refused, of members that change nothing here.
    fn check_unused(&self) -> Result<(), SetupError> {
        let sizes = [
            ("cap.pwc_buf_size", self.cap.pwc_buf_size, 1024),
            ("cap.ledger_entries", self.cap.ledger_entries, 1),
        ];
        for (member, value, least) in sizes {
            let size = value.cast_unsigned();
            if value >= least && (size > LARGEST_BUFFER || !size.is_power_of_two()) {
                return Err(bad(member, value, "a power of two up to 8192, or -1"));
            }
        }
        if !(PHOTON_ORDER_DEFAULT..=PHOTON_ORDER_STRICT).contains(&self.comp_order) {
            return Err(bad("attr.comp_order", self.comp_order, "a PHOTON_ORDER_ value"));
        }
        if !(PHOTON_COLL_IFACE_DEFAULT..PHOTON_COLL_IFACE_MAX).contains(&self.coll) {
            return Err(bad("coll", self.coll, "a PHOTON_COLL_IFACE_ value"));
        }
        Ok(())
    }
}
