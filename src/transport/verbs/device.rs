//! Opening the host's devices, and reading what they say of themselves.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::{fs, slice};

use verbs_sys::ibv_odp_transport_cap_bits::*;
use verbs_sys::*;

use super::choice::{Gid, Medium, Port};
use super::library::{Blank, GidEntry, Owned, RecentVerbs, Verbs, check, last_error};
use crate::error::OsError;
use crate::sys::host;

// Constants of `verbs.h` that the bindings lack.
const LINK_LAYER_ETHERNET: u8 = 2;
const GID_TYPE_ROCE_V2: u32 = 2;
const WINDOWS_OF_TYPE_2: u32 = 1 << 23 | 1 << 24;
const PORT_NEEDS_ROUTE_HEADER: u8 = 1;

/// What on-demand paging must cover. The source of a write counts as that of a send.
const TRANSFERS: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;

// Vendor ids.
const MELLANOX: u32 = 0x02c9;
const SOFT_ROCE: u32 = 0xff_ffff;

/// What a device can hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The depth of a send queue, or of a receive queue.
    pub queue: usize,
    pub completion_queue: usize,
    /// Reads that one queue pair may have started.
    pub reads_out: u8,
    /// Reads that one may be answering.
    pub reads_in: u8,
    /// Whether it has memory windows of type 2, which belong to one queue pair.
    pub has_windows: bool,
    /// Whether a region can be given other addresses than its pages have. The manual says so of all
    /// devices, but some drivers, such as hfi1's, apply them only to the remote key.
    pub can_move_regions: bool,
    /// The same for one that is paged on demand. Soft-RoCE takes its addresses for the process's.
    pub can_move_paged_regions: bool,
    /// Whether a region can follow the process's mappings, instead of pinning their pages.
    pub pages_on_demand: bool,
    pub is_iwarp: bool,
    /// Whether its queue pairs can [fail in silence](super::silent_failures).
    pub may_fail_silently: bool,
    /// Whether posting may make a system call through the C library.
    pub may_post_through_kernel: bool,
}

/// An open device.
pub struct Context {
    pub verbs: &'static Verbs,
    pub name: String,
    pub limits: Limits,
    /// Which of its interrupts the completion queues raise.
    pub vector: c_int,
    raw: Owned<ibv_context>,
}

/// The host's devices, and all their ports. A device that cannot be opened has one unusable port.
pub fn survey(verbs: &'static Verbs) -> Result<(Vec<Context>, Vec<Port>), String> {
    let mut count = 0;
    // SAFETY: the list is null or has `count` devices, which are valid until it is freed. Those
    // that are open then stay so.
    unsafe {
        let list =
            match Owned::new((verbs.ibv_get_device_list)(&mut count), verbs.ibv_free_device_list) {
                Ok(list) => list,
                // The kernel has no RDMA support loaded.
                Err(OsError(libc::ENOSYS)) => return Ok(Default::default()),
                Err(error) => return Err(format!("cannot list the RDMA devices: {error}")),
            };
        let (mut contexts, mut ports) = (Vec::new(), Vec::new());
        for &device in slice::from_raw_parts(list.as_ptr(), count as usize) {
            let name = name_of(device);
            match Context::open(verbs, device, name.clone()) {
                Ok((context, attributes)) => {
                    ports.extend(context.ports(&attributes));
                    contexts.push(context);
                }
                Err(obstacle) => ports.push(unusable(name, 1, obstacle)),
            }
        }
        Ok((contexts, ports))
    }
}

/// # Safety
/// `device` must be valid.
pub unsafe fn name_of(device: *const ibv_device) -> String {
    // SAFETY: the caller's condition; a device's name is a C string.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy().into_owned()
}

fn unusable(device: String, number: u8, obstacle: String) -> Port {
    Port { device, number, obstacle: Some(obstacle), ..Port::default() }
}

impl Context {
    /// # Safety
    /// `device` must be valid.
    unsafe fn open(
        verbs: &'static Verbs,
        device: *mut ibv_device,
        name: String,
    ) -> Result<(Self, ibv_device_attr), String> {
        let mut attributes = ibv_device_attr::blank();
        // SAFETY: the caller's condition.
        let is_iwarp = match unsafe { (*device).transport_type } {
            ibv_transport_type::IBV_TRANSPORT_IB => false,
            ibv_transport_type::IBV_TRANSPORT_IWARP => true,
            _ => return Err("is not InfiniBand, RoCE or iWARP".into()),
        };
        // SAFETY: the caller's condition, and the attributes are writable.
        let raw = unsafe {
            Owned::new((verbs.ibv_open_device)(device), verbs.ibv_close_device).and_then(|raw| {
                check((verbs.ibv_query_device)(raw.as_ptr(), &mut attributes)).map(|()| raw)
            })
        };
        let raw = raw.map_err(|error| format!("cannot be opened: {error}"))?;
        let count = |limit: c_int| usize::try_from(limit).unwrap_or(0);
        let reads = |limit: c_int| limit.clamp(0, u8::MAX.into()) as u8;
        let limits = Limits {
            queue: count(attributes.max_qp_wr),
            completion_queue: count(attributes.max_cqe),
            reads_out: reads(attributes.max_qp_init_rd_atom),
            reads_in: reads(attributes.max_qp_rd_atom),
            has_windows: attributes.device_cap_flags & WINDOWS_OF_TYPE_2 != 0,
            can_move_regions: [MELLANOX, SOFT_ROCE].contains(&attributes.vendor_id),
            can_move_paged_regions: attributes.vendor_id == MELLANOX,
            // Before Linux 5.6, mlx5 faults the wrong pages in for a region that has been moved.
            // SAFETY: the device is open.
            pages_on_demand: unsafe { on_demand_operations(raw.as_ptr()) } & TRANSFERS == TRANSFERS
                && host::linux_version() >= (5, 6),
            is_iwarp,
            may_fail_silently: attributes.vendor_id == SOFT_ROCE,
            may_post_through_kernel: attributes.vendor_id != MELLANOX,
        };
        if limits.reads_out == 0 || limits.reads_in == 0 {
            return Err("cannot do RDMA reads".into());
        }
        Ok((Self { verbs, name, limits, vector: 0, raw }, attributes))
    }

    pub fn as_ptr(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    /// Takes the interrupt whose `turn` it is, since each is handled on another processor.
    pub fn take_vector(&mut self, turn: usize) {
        // SAFETY: the device is open.
        let count = unsafe { (*self.as_ptr()).num_comp_vectors };
        self.vector = (turn % count.max(1) as usize) as c_int;
    }

    fn query_port(&self, number: u8) -> Result<ibv_port_attr, OsError> {
        let mut port = ibv_port_attr::blank();
        // SAFETY: the device is open, and the attributes are writable.
        check(unsafe { (self.verbs.ibv_query_port)(self.as_ptr(), number, &mut port) })?;
        Ok(port)
    }

    /// Fails if the port with this `number` has gone down.
    pub fn check_port(&self, number: u8) -> Result<(), OsError> {
        let is_active = self.query_port(number)?.state == ibv_port_state::IBV_PORT_ACTIVE;
        if is_active { Ok(()) } else { Err(OsError(libc::ENETDOWN)) }
    }

    fn ports(&self, device: &ibv_device_attr) -> Vec<Port> {
        let query = |number| (number, self.query_port(number));
        let ports = Vec::from_iter((1..=device.phys_port_cnt).map(query));
        let room =
            ports.iter().flat_map(|(_, port)| port).map(|port| port.gid_tbl_len as usize).sum();
        let table = self.gid_table(room);
        let describe = |(number, port): (u8, Result<ibv_port_attr, OsError>)| match port {
            Ok(port) if port.state == ibv_port_state::IBV_PORT_ACTIVE => {
                self.describe(number, &port, table.as_deref().ok())
            }
            Ok(_) => unusable(self.name.clone(), number, "is not active (see ibv_devinfo)".into()),
            Err(error) => {
                unusable(self.name.clone(), number, format!("cannot be queried: {error}"))
            }
        };
        ports.into_iter().map(describe).collect()
    }

    fn describe(&self, number: u8, port: &ibv_port_attr, table: Option<&[GidEntry]>) -> Port {
        let listed = |entry: &GidEntry| {
            let (address, is_roce_v2) = (entry.gid.into(), entry.kind == GID_TYPE_ROCE_V2);
            let index = entry.index.try_into().ok().filter(|_| entry.port == u32::from(number))?;
            Some(Gid { index, address, is_roce_v2 })
        };
        let gids = match table {
            Some(table) => table.iter().filter_map(listed).collect(),
            None => {
                let indexes = (0..=u8::MAX).take(port.gid_tbl_len as usize);
                indexes.filter_map(|index| self.gid(number, index)).collect()
            }
        };
        // The width is coded as a number of lanes, and the speed as each lane's rate in 100 Mb/s.
        let decode = |bits: u8, values: [u32; 8]| values[bits.trailing_zeros() as usize % 8];
        let lanes = decode(port.active_width, [1, 4, 8, 12, 2, 1, 1, 1]);
        let rate = decode(port.active_speed, [25, 50, 100, 100, 140, 250, 500, 1000]);
        let medium = match port.link_layer {
            _ if self.limits.is_iwarp => Medium::Iwarp,
            LINK_LAYER_ETHERNET => Medium::Ethernet,
            _ => Medium::InfiniBand,
        };
        Port {
            device: self.name.clone(),
            number,
            obstacle: None,
            medium,
            lid: port.lid,
            partitions: (0..port.pkey_tbl_len).map(|at| self.partition_key(number, at)).collect(),
            needs_route_header: port.flags & PORT_NEEDS_ROUTE_HEADER != 0,
            mtu: port.active_mtu as u8,
            longest_message: port.max_msg_sz,
            speed: lanes * rate,
            gids,
        }
    }

    fn partition_key(&self, port: u8, index: u16) -> u16 {
        let mut key = 0;
        // SAFETY: the device is open, and the key is writable. A failure leaves one that is
        // invalid.
        unsafe { (self.verbs.ibv_query_pkey)(self.as_ptr(), port, index.into(), &mut key) };
        u16::from_be(key)
    }

    /// The entries in use on all ports, which have `room` for so many.
    fn gid_table(&self, room: usize) -> Result<Vec<GidEntry>, OsError> {
        let query = RecentVerbs::load().ok_or(OsError(libc::ENOSYS))?._ibv_query_gid_table;
        let mut table = vec![GidEntry::default(); room];
        // SAFETY: the device is open, and the table is as large as the call is told.
        let count =
            unsafe { query(self.as_ptr(), table.as_mut_ptr(), room, 0, size_of::<GidEntry>()) };
        table.truncate(count.try_into().map_err(|_| last_error())?);
        Ok(table)
    }

    /// One entry, where the library cannot give them all.
    fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let mut gid = ibv_gid::blank();
        // SAFETY: the device is open, the GID is writable, and any bytes are a valid address.
        let address = unsafe {
            check((self.verbs.ibv_query_gid)(self.as_ptr(), port, index.into(), &mut gid)).ok()?;
            Some(Ipv6Addr::from(gid.raw)).filter(|address| address.to_bits() as u64 != 0)?
        };
        let kind =
            format!("/sys/class/infiniband/{}/ports/{port}/gid_attrs/types/{index}", self.name);
        let is_roce_v2 = fs::read_to_string(kind).is_ok_and(|kind| kind.contains("v2"));
        Some(Gid { index, address, is_roce_v2 })
    }
}
