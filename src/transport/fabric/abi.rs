//! The part of libfabric's binary interface that is used, which is the same from 1.9 to 2.x.
//!
//! The names are those of its headers, against which a test checks each offset and value. Its
//! structs grow at their ends, so those that it makes are declared only as far as they are read.

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

macro_rules! structs {
    ($($name:ident { $($member:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] pub struct $name { $(pub $member: $type),* })*

        /// Each member's struct, name, offset and size.
        #[cfg(test)]
        pub const MEMBERS: &[(&str, &str, usize, usize)] = &[$($((
            stringify!($name),
            stringify!($member),
            std::mem::offset_of!($name, $member),
            size_of::<$type>(),
        ),)*)*];
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_LOCAL_COMM: u64 = 1 << 51;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_ORDER_RAW: u64 = 1 << 1;
    FI_ORDER_WAW: u64 = 1 << 4;
    FI_ORDER_RMA_RAW: u64 = 1 << 33;
    FI_ORDER_RMA_WAW: u64 = 1 << 35;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_MR_BASIC: c_int = 1;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_SAFE: c_int = 1;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_OPT_ENDPOINT: c_int = 0;
    FI_RM_ENABLED: c_int = 2;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_EOTHER: c_int = 256;
    FI_EAVAIL: c_int = 259;
    FI_ENOKEY: c_int = 266;
    FI_EOVERRUN: c_int = 268;
}

/// `FI_OPT_EFA_EMULATED_READ` and `FI_OPT_EFA_EMULATED_WRITE`, which headers have from 1.18 on.
pub const EFA_EMULATIONS: [c_int; 2] = [1 - (0xefa << 16), 2 - (0xefa << 16)];

pub type Any = *mut c_void;

/// A function that is never called.
type Unused = usize;

structs! {
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: Any, dest_addr: Any, handle: Any, tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize,
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize,
    }
    fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize,
    }
    fi_domain_attr {
        domain: Any, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize,
    }
    fi_fabric_attr { fabric: Any, name: *mut c_char, prov_name: *mut c_char }

    fid { fclass: usize, context: Any, ops: *const fi_ops }
    fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Any) -> c_int,
    }

    fid_fabric { fid: fid, ops: *const fi_ops_fabric }
    fi_ops_fabric {
        size: usize,
        domain:
            unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Any) -> c_int,
        passive_ep: Unused,
        eq_open:
            unsafe extern "C" fn(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Any) -> c_int,
        wait_open: Unused,
        trywait: Option<unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int>,
    }

    fi_eq_attr { size: usize, flags: u64, wait_obj: c_int, signaling_vector: c_int, wait_set: Any }
    fid_eq { fid: fid }

    fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    fi_ops_domain {
        size: usize,
        av_open:
            unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Any) -> c_int,
        cq_open:
            unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Any) -> c_int,
        endpoint:
            unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Any) -> c_int,
    }
    fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(
            *mut fid, Any, usize, u64, u64, u64, u64, *mut *mut fid_mr, Any,
        ) -> c_int,
    }
    fid_mr { fid: fid, mem_desc: Any, key: u64 }

    fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: *const c_char,
        map_addr: Any, flags: u64,
    }
    fid_av { fid: fid, ops: *const fi_ops_av }
    fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Any) -> c_int,
        insertsvc: Any, insertsym: Any,
        remove: unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> c_int,
    }

    fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int,
        wait_cond: c_int, wait_set: Any,
    }
    fid_cq { fid: fid, ops: *const fi_ops_cq }
    fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    fi_cq_msg_entry { op_context: Any, flags: u64, len: usize }
    fi_cq_err_entry {
        op_context: Any, flags: u64, len: usize, buf: Any, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: Any, err_data_size: usize,
    }

    fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg,
        rma: *const fi_ops_rma,
    }
    fi_ops_ep {
        size: usize, cancel: Unused,
        getopt: unsafe extern "C" fn(*mut fid, c_int, c_int, Any, *mut usize) -> c_int,
    }
    fi_ops_cm {
        size: usize, setname: Unused,
        getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
    }
    fi_ops_msg {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, Any, usize, Any, u64, Any) -> isize,
        recvv: Unused, recvmsg: Unused,
        send: unsafe extern "C" fn(*mut fid_ep, Any, usize, Any, u64, Any) -> isize,
        sendv: Unused, sendmsg: Unused,
        inject: unsafe extern "C" fn(*mut fid_ep, Any, usize, u64) -> isize,
    }
    fi_ops_rma {
        size: usize, read: Unused, readv: Unused,
        readmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
        write: Unused, writev: Unused,
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
    }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
    fi_msg_rma {
        msg_iov: *const libc::iovec, desc: *mut Any, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: Any, data: u64,
    }
    fi_context2 { internal: [Any; 8] }
}

#[cfg(test)]
mod tests {
    use std::ffi::{CStr, CString};
    use std::fmt::Write as _;

    use super::super::library::{Functions, with_signals_kept};
    use super::*;
    use crate::sys::dl::Library;

    /// `CPATH` chooses the headers.
    #[test]
    fn layouts_and_constants_are_those_of_the_headers() {
        let mut program = String::new();
        for header in ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_rma"] {
            writeln!(program, "#include <rdma/{header}.h>").unwrap();
        }
        let mut check =
            |claim: String| writeln!(program, "_Static_assert({claim}, \"{claim}\");").unwrap();
        for (name, value) in CONSTANTS {
            check(format!("{name} == {value}ULL"));
        }
        for (name, member, offset, size) in MEMBERS {
            let member = member.trim_start_matches("r#");
            check(format!("offsetof(struct {name}, {member}) == {offset}"));
            check(format!("sizeof ((struct {name} *)0)->{member} == {size}"));
        }
        let ours_to_make = [
            ("fi_av_attr", size_of::<fi_av_attr>()),
            ("fi_eq_attr", size_of::<fi_eq_attr>()),
            ("fi_cq_attr", size_of::<fi_cq_attr>()),
            ("fi_cq_msg_entry", size_of::<fi_cq_msg_entry>()),
            ("fi_msg_rma", size_of::<fi_msg_rma>()),
            ("fi_context2", size_of::<fi_context2>()),
        ];
        for (name, size) in ours_to_make {
            check(format!("sizeof(struct {name}) == {size}"));
        }
        let [read, write] = EFA_EMULATIONS;
        program += &format!(
            "#if FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 18\n#include <rdma/fi_ext.h>\n\
             _Static_assert(FI_OPT_EFA_EMULATED_READ == {read}, \"read\");\n\
             _Static_assert(FI_OPT_EFA_EMULATED_WRITE == {write}, \"write\");\n#endif\n"
        );
        crate::testing::assert_compiles_as_c(&program, &[]);
    }

    /// For a library that comes without headers, which `PHOTON_FABRIC_LIBRARY` may name.
    #[test]
    fn the_library_finds_each_attribute_where_it_was_put() {
        let path = std::env::var_os("PHOTON_FABRIC_LIBRARY").unwrap_or("libfabric.so.1".into());
        let name = CString::new(path.as_encoded_bytes()).unwrap();
        let library = with_signals_kept(|| Library::load(&name)).unwrap().exclusive();
        // SAFETY: the functions have these types, and a new info has all its attributes.
        let text = unsafe {
            type Describe = unsafe extern "C" fn(*const fi_info, c_int) -> *const c_char;
            let describe: Describe = library.function(c"fi_tostr").unwrap();
            let functions = Functions::load(Some(path.as_ref())).unwrap();
            let info = &mut *(functions.fi_dupinfo)(std::ptr::null());
            let (transmit, receive) = (&mut *info.tx_attr, &mut *info.rx_attr);
            let (endpoint, domain) = (&mut *info.ep_attr, &mut *info.domain_attr);
            (info.caps, info.mode, info.addr_format) = (FI_RMA, FI_CONTEXT2, FI_SOCKADDR_IN6);
            (transmit.op_flags, transmit.msg_order) = (FI_DELIVERY_COMPLETE, FI_ORDER_RMA_WAW);
            (transmit.inject_size, transmit.size) = (101, 102);
            (receive.msg_order, receive.size) = (FI_ORDER_RMA_RAW, 103);
            (endpoint.r#type, endpoint.max_msg_size) = (FI_EP_RDM, 104);
            (endpoint.max_order_raw_size, endpoint.max_order_waw_size) = (105, 106);
            (domain.threading, domain.resource_mgmt) = (FI_THREAD_SAFE, FI_RM_ENABLED);
            (domain.mr_mode, domain.mr_key_size) = (FI_MR_ENDPOINT, 107);
            (*info.fabric_attr).prov_name = c"ours".as_ptr().cast_mut();
            CStr::from_ptr(describe(info, 0)).to_str().unwrap()
        };
        let expected = "caps: [ FI_RMA ]|mode: [ FI_CONTEXT2 ]|addr_format: FI_SOCKADDR_IN6|\
            op_flags: [ FI_DELIVERY_COMPLETE ]|msg_order: [ FI_ORDER_RMA_WAW ]|inject_size: 101|\
            size: 102|msg_order: [ FI_ORDER_RMA_RAW ]|size: 103|type: FI_EP_RDM|max_msg_size: 104|\
            max_order_raw_size: 105|max_order_waw_size: 106|threading: FI_THREAD_SAFE|\
            resource_mgmt: FI_RM_ENABLED|mr_mode: [ FI_MR_ENDPOINT ]|mr_key_size: 107|\
            prov_name: ours";
        let mut lines = text.lines().map(str::trim);
        for line in expected.split('|') {
            assert!(lines.any(|each| each == line), "no {line:?} in its place in {text}");
        }
    }
}
