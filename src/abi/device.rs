//! The network device that this rank uses.

use std::ffi::{c_char, c_int};

use super::arguments::Out;
use super::boundary::Call;
use super::types::*;

/// Points `*dev_name` at the name of this rank's network device, such as "mlx5_0".
///
/// A job that needs none has "shm". The library owns the text until `photon_finalize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_get_dev_name(dev_name: *mut *mut c_char) -> c_int {
    Call("photon_get_dev_name").in_job(|job| {
        // SAFETY: the caller's pointer is null or writable.
        let out = unsafe { Out::required(dev_name, "the name's pointer") }?;
        out.set(job.device.name.as_ptr().cast_mut());
        Ok(())
    })
}

/// Stores the address of that device in `*addr`.
///
/// For `AF_INET` that is its IPv4 address in `s_addr`, in network order, or 0 if it has none. For
/// any other family it is the 16 bytes of its GID, or of its IP address in that form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_get_dev_addr(af: c_int, addr: photonAddr) -> c_int {
    Call("photon_get_dev_addr").in_job(|job| {
        let mut address = photon_addr_t { raw: job.device.gid.octets() };
        if af == libc::AF_INET {
            address.raw = [0; 16];
            address.s_addr = job.device.ipv4.map_or(0, |ip| u32::from_ne_bytes(ip.octets())).into();
        }
        // SAFETY: the caller's pointer is null or writable.
        unsafe { Out::required(addr, "the address") }?.set(address);
        Ok(())
    })
}
