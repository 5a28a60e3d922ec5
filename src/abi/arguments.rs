//! Turning C's pointers and numbers into checked values.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::time::Duration;

use super::process::REGISTRY;
use super::types::*;
use crate::Rank;
use crate::error::Error;
use crate::job::Id;
use crate::job::Job;
use crate::memory::{Extent, Key, Remote, accessible};
use crate::numeric::Element;
use crate::sys::bytes::{Destination, Source};
use crate::sys::protection;
use crate::sys::sync::rarely;
use crate::transport::Local;

/// From this length on, a system call to check a range is worth it.
const LONG: u64 = 256 << 10;

/// A place where the caller wants a result.
#[derive(Clone, Copy)]
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    /// # Safety
    /// `pointer` must be null, or writable for the rest of the call.
    #[inline]
    pub unsafe fn optional(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    /// # Safety
    /// As for [`optional`](Self::optional).
    #[inline]
    pub unsafe fn required(pointer: *mut T, what: &'static str) -> Result<Self, Error> {
        // SAFETY: the caller's condition is the same.
        unsafe { Self::optional(pointer) }.ok_or_else(|| rarely(Error::Null(what)))
    }

    #[inline]
    pub fn set(&self, value: T) {
        // SAFETY: the constructors' condition.
        unsafe { self.0.write_unaligned(value) };
    }

    /// For [`set_member`].
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Writes one member of the struct behind an [`Out`], and leaves the others as they are.
macro_rules! set_member {
    ($out:expr, $($member:ident).+, $value:expr) => {{
        let (whole, value) = ($out.as_ptr(), $value);
        // SAFETY: the member is part of a struct that is writable.
        unsafe { (&raw mut (*whole).$($member).+).write_unaligned(value) };
    }};
}
pub(super) use set_member;

/// Which way a transfer goes.
#[derive(Clone, Copy)]
pub enum Direction {
    Put,
    Get,
}

impl Direction {
    /// The caller's end of a transfer.
    ///
    /// # Safety
    /// If the transfer is accepted, the range must stay valid until it is reported.
    #[inline]
    pub unsafe fn local(self, address: usize, len: u64) -> Local {
        // SAFETY: the caller's condition.
        unsafe {
            match self {
                Self::Put => Local::Put(Source::new(address, len as usize)),
                Self::Get => Local::Get(Destination::new(address, len as usize)),
            }
        }
    }
}

/// The address of a caller's memory, which is used by number from here on.
#[inline]
pub fn address_of(pointer: *mut c_void) -> usize {
    pointer.expose_provenance()
}

/// The place that a descriptor names. Its size is not read: programs leave it unset.
///
/// # Safety
/// `descriptor` must be null or readable.
#[inline]
pub unsafe fn place(descriptor: photonBuffer, what: &'static str) -> Result<Remote, Error> {
    if descriptor.is_null() {
        return rarely(Err(Error::Null(what)));
    }
    // SAFETY: the caller's condition.
    unsafe {
        let address = (&raw const (*descriptor).addr).read_unaligned() as u64;
        let id = (&raw const (*descriptor).priv_.key0).read_unaligned();
        let token = (&raw const (*descriptor).priv_.key1).read_unaligned();
        Ok(Remote { address, key: Key { id, token } })
    }
}

impl photon_buffer_t {
    /// The descriptor of `size` bytes at a place.
    #[inline]
    pub(super) fn new(Remote { address, key }: Remote, size: u64) -> Self {
        let priv_ = photon_buffer_priv_t { key0: key.id, key1: key.token };
        Self { addr: address as usize, size, priv_ }
    }
}

/// # Safety
/// An id with a size must point to that many bytes.
#[inline]
pub unsafe fn read_id<'a>(
    id: photon_cid,
    wanted: bool,
    limit: u32,
) -> Result<Option<Id<'a>>, Error> {
    // Programs may leave an id that they suppress unset.
    if !wanted {
        return Ok(None);
    }
    match id.size {
        0 => Ok(Some(Id::Value(id.value))),
        len if len > limit => Err(Error::IdTooLong { len, limit }),
        _ if id.value == 0 => Err(Error::Null("the data of an id with a size")),
        // SAFETY: the caller's condition.
        len => Ok(Some(Id::Bytes(unsafe { Source::new(id.value as usize, len as usize) }))),
    }
}

/// The caller's `len` bytes at `address`, which need no registration.
///
/// # Safety
/// If there can be such a range, it must be readable for as long as the operation uses it.
#[inline]
pub unsafe fn lend(address: usize, len: u64, what: &'static str) -> Result<Source<'static>, Error> {
    // SAFETY: the caller's condition, and nothing is written.
    check_readable(unsafe { lend_mut(address, len, what) }?.as_source(), what)
}

/// [`lend`] for a descriptor's bytes. If they are registered and were used before, that makes no
/// system call.
///
/// # Safety
/// As for that.
#[inline]
pub unsafe fn lend_described(
    at: Remote,
    len: u64,
    what: &'static str,
) -> Result<Source<'static>, Error> {
    // SAFETY: the caller's condition.
    unsafe {
        match len >= LONG && REGISTRY.open(at.key.fingerprint(), at.address, len).is_ok() {
            true => check_readable(Source::new(at.address as usize, len as usize), what),
            false => lend(at.address as usize, len, what),
        }
    }
}

/// [`lend`] for bytes that are to be written.
///
/// # Safety
/// As for that, and it must be writable.
#[inline]
pub unsafe fn lend_mut(
    address: usize,
    len: u64,
    what: &'static str,
) -> Result<Destination<'static>, Error> {
    check_range(address, len, what)?;
    check_mapped(address, len, what)?;
    // SAFETY: the caller's condition.
    Ok(unsafe { Destination::new(address, len as usize) })
}

/// Fails unless there can be `len` bytes at `address`.
#[inline]
pub fn check_range(address: usize, len: u64, what: &'static str) -> Result<(), Error> {
    if address == 0 && len > 0 {
        return Err(Error::Null(what));
    }
    if Extent::new(address as u64, len)?.size() > isize::MAX as u64 {
        return Err(Error::Overflow { address: address as u64, len });
    }
    Ok(())
}

/// [`lend_mut`] for bytes that are all going to be written, and so can be checked now.
///
/// # Safety
/// As for that.
#[inline]
pub unsafe fn lend_output(
    address: usize,
    len: u64,
    what: &'static str,
) -> Result<Destination<'static>, Error> {
    // SAFETY: the caller's condition.
    let bytes = unsafe { lend_mut(address, len, what) }?;
    accessible::check_write(bytes).map(|()| bytes).map_err(|_| protected(bytes.as_source(), what))
}

#[inline]
fn check_readable<'a>(bytes: Source<'a>, what: &'static str) -> Result<Source<'a>, Error> {
    accessible::check_read(bytes).map(|()| bytes).map_err(|_| protected(bytes, what))
}

fn protected(bytes: Source<'_>, what: &'static str) -> Error {
    Error::Unmapped { what, address: bytes.address() as u64, len: bytes.len() as u64 }
}

/// Catches a length that is wild.
#[inline]
fn check_mapped(address: usize, len: u64, what: &'static str) -> Result<(), Error> {
    let is_sound = len < LONG || protection::is_mapped(address, len as usize);
    if is_sound { Ok(()) } else { Err(Error::Unmapped { what, address: address as u64, len }) }
}

/// The entries of a caller's array.
///
/// # Safety
/// `array` must be null, or have `count` entries for as long as they are read.
pub unsafe fn read_array<T>(
    array: *mut T,
    count: c_int,
    what: &'static str,
) -> Result<impl ExactSizeIterator<Item = T>, Error> {
    let count =
        usize::try_from(count).map_err(|_| Error::Invalid { what: "the count", value: count })?;
    if array.is_null() && count > 0 {
        return Err(Error::Null(what));
    }
    check_mapped(array.addr(), (count * size_of::<T>()) as u64, what)?;
    // SAFETY: the caller's condition.
    Ok((0..count).map(move |index| unsafe { array.add(index).read_unaligned() }))
}

#[inline]
pub fn element_of(datatype: photon_datatype) -> Result<Element, Error> {
    Element::from_repr(datatype.cast_unsigned())
        .ok_or(Error::Invalid { what: "the datatype", value: datatype })
}

/// A rank, or `None` for `PHOTON_ANY_SOURCE`.
#[inline]
pub fn rank_or_any(job: &Job, proc: c_int) -> Result<Option<Rank>, Error> {
    (proc != PHOTON_ANY_SOURCE).then(|| job.rank_of(proc)).transpose()
}

/// A timeout in milliseconds, of which -1 is none.
pub fn read_timeout(milliseconds: c_int) -> Result<Option<Duration>, Error> {
    match u64::try_from(milliseconds) {
        Ok(milliseconds) => Ok(Some(Duration::from_millis(milliseconds))),
        Err(_) if milliseconds == -1 => Ok(None),
        Err(_) => Err(Error::Invalid { what: "the timeout", value: milliseconds }),
    }
}

/// Checks that `flags` holds only `PHOTON_REQ_` flags.
#[inline]
pub fn check_request_flags(flags: c_int) -> Result<(), Error> {
    const KNOWN: c_int = PHOTON_REQ_COMPLETED | PHOTON_REQ_PWC_NO_LCE | PHOTON_REQ_PWC_NO_RCE;
    if flags & !KNOWN == 0 { Ok(()) } else { Err(Error::Invalid { what: "flags", value: flags }) }
}

/// The original's code for an unregistered buffer in gets and direct transfers.
pub fn minus_one_if_unregistered(error: &Error) -> Option<c_int> {
    matches!(error, Error::Unregistered { .. } | Error::Overflow { .. }).then_some(-1)
}
