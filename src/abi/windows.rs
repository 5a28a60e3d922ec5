//! Lending memory to an endpoint's peer, and using what it has lent.

use std::ffi::{c_int, c_void};

use super::arguments::{Out, address_of, lend, lend_mut};
use super::boundary::Call;
use super::handles::{ENDPOINTS, photonEndpoint};
use super::types::*;
use crate::endpoint::{self, ByteOrder, Endpoint, Window};
use crate::error::Error;
use crate::memory::Permission;
use crate::transport::Local;

impl From<Window> for photon_window_t {
    fn from(Window { offset, token, length }: Window) -> Self {
        Self { offset, token, length }
    }
}

/// # Safety
/// `window` must be null or readable.
pub(super) unsafe fn read_window(window: *const photon_window_t) -> Result<Window, Error> {
    // SAFETY: the caller's condition.
    let window = (!window.is_null()).then(|| unsafe { window.read_unaligned() });
    let photon_window_t { offset, token, length } = window.ok_or(Error::Null("the window"))?;
    Ok(Window { offset, token, length })
}

fn read_order(order: c_int) -> Result<ByteOrder, Error> {
    match order {
        PHOTON_WINDOW_LITTLE_ENDIAN => Ok(ByteOrder::Little),
        PHOTON_WINDOW_BIG_ENDIAN => Ok(ByteOrder::Big),
        value => Err(Error::Invalid { what: "the byte order", value }),
    }
}

pub(super) fn read_rights(rights: c_int) -> Result<Permission, Error> {
    if rights == 0 || rights & !(PHOTON_WINDOW_READ | PHOTON_WINDOW_WRITE) != 0 {
        return Err(Error::Invalid { what: "the rights", value: rights });
    }
    Ok(Permission {
        read: rights & PHOTON_WINDOW_READ != 0,
        write: rights & PHOTON_WINDOW_WRITE != 0,
    })
}

/// Refuses an access that ends beyond 32 bits, which is how the header passes on one that does not fit.
fn check_32_bits(at: u32, size: u32) -> Result<(), endpoint::Error> {
    at.checked_add(size).map(drop).ok_or(endpoint::Error::Beyond32Bits)
}

/// # Safety
/// The pointers must be null or sound, and the bytes writable if the `rights` say so.
unsafe fn register(
    endpoint: &Endpoint,
    (addr, size): (*mut c_void, u64),
    rights: c_int,
    out: *mut photon_window_t,
) -> Result<(), endpoint::Error> {
    // SAFETY: the caller's condition, and the bytes are written only with that right.
    let (out, bytes) = unsafe {
        (
            Out::required(out, "the window's pointer")?,
            lend_mut(address_of(addr), size, "the range")?,
        )
    };
    out.set(endpoint.lend(bytes, read_rights(rights)?)?.into());
    Ok(())
}

/// Lends `size` bytes to this endpoint's peer, and to nobody else.
///
/// `size` is below 4 GiB. `rights` is `PHOTON_WINDOW_READ`, `PHOTON_WINDOW_WRITE` or both. Pass
/// `*out` to the peer in any way. The memory must stay mapped until the window is deregistered or
/// the endpoint is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_register(
    ep: photonEndpoint,
    addr: *mut c_void,
    size: u32,
    rights: c_int,
    out: *mut photon_window_t,
) -> c_int {
    ENDPOINTS.run(Call("photon_window_register"), ep, |endpoint| match rights {
        PHOTON_WINDOW_TOO_LARGE_ => Err(endpoint::Error::Beyond32Bits),
        // SAFETY: the caller's pointers are null or sound.
        _ => unsafe { register(endpoint, (addr, size.into()), rights, out) },
    })
}

/// `photon_window_register` for any size.
///
/// From 4 GiB on, the window's `length` is all ones and its owner checks the bound. The calls that
/// take pieces reach all of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_register64(
    ep: photonEndpoint,
    addr: *mut c_void,
    size: u64,
    rights: c_int,
    out: *mut photon_window_t,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound.
    ENDPOINTS.run(Call("photon_window_register64"), ep, |endpoint| unsafe {
        register(endpoint, (addr, size), rights, out)
    })
}

/// Takes a window back, also after the connection has ended. No byte of it is read or written again.
///
/// An access that is under way fails, and the connection carries on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_deregister(
    ep: photonEndpoint,
    window: *const photon_window_t,
) -> c_int {
    ENDPOINTS.run(Call("photon_window_deregister"), ep, |endpoint| {
        // SAFETY: the caller's pointer is null or readable.
        endpoint.revoke(unsafe { read_window(window) }?)
    })
}

/// Writes `size` bytes into the peer's window from its byte `at` on, and returns once they are there.
///
/// `data` needs no registration. An access that the window does not allow changes nothing. It gives
/// `PHOTON_ERROR`, and the connection carries on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_write(
    ep: photonEndpoint,
    data: *const c_void,
    size: u32,
    remote: *const photon_window_t,
    at: u32,
) -> c_int {
    // SAFETY: the caller's pointers are null or readable, and nothing uses them after the call.
    ENDPOINTS.run(Call("photon_window_write"), ep, |endpoint| unsafe {
        let bytes = lend(data.expose_provenance(), size.into(), "the data")?;
        check_32_bits(at, size)?;
        endpoint.transfer(Local::Put(bytes), read_window(remote)?, at.into())
    })
}

/// Reads `size` bytes of the peer's window from its byte `at` on. It is otherwise like a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_read(
    ep: photonEndpoint,
    data: *mut c_void,
    size: u32,
    remote: *const photon_window_t,
    at: u32,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound, and nothing uses them after the call.
    ENDPOINTS.run(Call("photon_window_read"), ep, |endpoint| unsafe {
        let bytes = lend_mut(address_of(data), size.into(), "the buffer")?;
        check_32_bits(at, size)?;
        endpoint.transfer(Local::Get(bytes), read_window(remote)?, at.into())
    })
}

/// Writes a window's 16 wire bytes: its offset, its token and its length.
///
/// `order` is `PHOTON_WINDOW_LITTLE_ENDIAN` or `PHOTON_WINDOW_BIG_ENDIAN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_encode(
    window: *const photon_window_t,
    order: c_int,
    bytes: *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound.
    Call("photon_window_encode").run(|| unsafe {
        Out::required(bytes.cast(), "the bytes")?
            .set(read_window(window)?.encode(read_order(order)?));
        Ok(())
    })
}

/// Reads a window from its 16 wire bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn photon_window_decode(
    bytes: *const c_void,
    order: c_int,
    out: *mut photon_window_t,
) -> c_int {
    // SAFETY: the caller's pointers are null or sound.
    Call("photon_window_decode").run(|| unsafe {
        let bytes = *bytes.cast::<[u8; 16]>().as_ref().ok_or(Error::Null("the bytes"))?;
        Out::required(out, "the window's pointer")?
            .set(Window::decode(bytes, read_order(order)?).into());
        Ok(())
    })
}
