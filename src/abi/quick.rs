//! The commonest put and probe, by short paths.
//!
//! Each either does exactly what its entry point would, or does nothing and gives `None`. Errors
//! are always left to the entry point.

use std::ffi::c_int;

use super::arguments::{Out, Post, place};
use super::process::RUNTIME;
use super::types::*;
use crate::memory::{Key, accessible};
use crate::sys::bytes::Source;
use crate::sys::sync::rarely;
use crate::transport::shm::ShmLink;

/// A put with data, whose ids are by value. The `SHORT` form takes only packed puts of a few words,
/// and with so little to decide keeps its values in registers.
///
/// # Safety
/// As for `photon_put_with_completion`.
#[inline(always)]
pub unsafe fn put<const SHORT: bool>(
    &Post { proc, size, lbuf, rbuf, local, remote, flags }: &Post,
) -> Option<()> {
    let local = match flags {
        PHOTON_REQ_NIL if local.size == 0 => Some(local.value),
        PHOTON_REQ_PWC_NO_LCE => None,
        _ => return rarely(None),
    };
    let longest = if SHORT { ShmLink::SHORT as u64 } else { isize::MAX as u64 };
    if !(1..=longest).contains(&size) || remote.size != 0 || lbuf.is_null() || rbuf.is_null() {
        return rarely(None);
    }
    let Some(runtime) = RUNTIME.try_enter() else { return rarely(None) };
    // SAFETY: the caller's descriptors are readable, and it keeps the local range until the
    // operation is reported.
    unsafe {
        let here = place(lbuf, "").ok()?;
        if here.address.cast_signed() <= 0 {
            return rarely(None);
        }
        let (engine, peer) = (&runtime.engine, proc.cast_unsigned());
        let (data, to) = (Source::new(here.address as usize, size as usize), place(rbuf, "").ok()?);
        if !accessible::is_known_readable(data)
            && (SHORT || !accessible::are_all_known_readable(data))
        {
            return rarely(None);
        }
        if SHORT {
            return engine.try_short_put(peer, data, to, local, remote.value);
        }
        engine.try_put(peer, (data, here.key != Key::NONE), to, local, remote.value).then_some(())
    }
}

/// A probe of one queue, for any rank and with no callback, that finds an id by value.
///
/// # Safety
/// The pointers must be null or writable.
#[inline(always)]
pub unsafe fn take(
    local: bool,
    flag: *mut c_int,
    id: *mut photon_cid,
    src: *mut c_int,
) -> Option<()> {
    // SAFETY: the caller's condition.
    let (flag, id, src) =
        unsafe { (Out::optional(flag)?, Out::optional(id)?, Out::optional(src)?) };
    let (peer, value) = RUNTIME.try_enter()?.engine.try_take(local)?;
    flag.set(1);
    id.set(photon_cid { value, size: 0 });
    src.set(if local { PHOTON_ANY_SOURCE } else { peer.cast_signed() });
    Some(())
}
