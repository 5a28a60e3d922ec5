//! Windows: their names, and the checks on them where no adapter makes those.

use rustc_hash::FxHashMap;
use zerocopy::{BigEndian, FromBytes, IntoBytes, LittleEndian, U32, U64};

use super::Error;
use crate::error::Refusal;
use crate::memory::{Extent, Key, Lender, Permission, Remote, accessible};
use crate::sys::bytes::{Destination, Source};
use crate::sys::protection;

/// Names a range that one endpoint has lent to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Where it starts, as its owner counts.
    pub offset: u64,
    /// Admits to it.
    pub token: u32,
    /// How many bytes it has.
    pub length: u32,
}

/// Which byte of a number comes first.
#[derive(Clone, Copy, Debug)]
pub enum ByteOrder {
    /// The least significant.
    Little,
    /// The most significant.
    Big,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Wire<O>(U64<O>, U32<O>, U32<O>);

impl Window {
    /// Its offset, its token and its length.
    pub fn encode(self, order: ByteOrder) -> [u8; 16] {
        match order {
            ByteOrder::Little => zerocopy::transmute!(self.to_wire::<LittleEndian>()),
            ByteOrder::Big => zerocopy::transmute!(self.to_wire::<BigEndian>()),
        }
    }

    /// Undoes [`encode`](Self::encode).
    pub fn decode(bytes: [u8; 16], order: ByteOrder) -> Self {
        match order {
            ByteOrder::Little => Self::from_wire::<LittleEndian>(zerocopy::transmute!(bytes)),
            ByteOrder::Big => Self::from_wire::<BigEndian>(zerocopy::transmute!(bytes)),
        }
    }

    fn to_wire<O: zerocopy::ByteOrder>(self) -> Wire<O> {
        Wire(self.offset.into(), self.token.into(), self.length.into())
    }

    fn from_wire<O: zerocopy::ByteOrder>(Wire(offset, token, length): Wire<O>) -> Self {
        Self { offset: offset.get(), token: token.get(), length: length.get() }
    }

    /// The place that a link knows byte `at` by.
    pub(super) fn place(self, at: u32) -> Remote {
        let key = Key::NONE.with_adapter_key(self.token.into());
        Remote { address: self.offset.wrapping_add(at.into()), key }
    }
}

/// Refuses a range that is not mapped, or that is too short to hold a guard page and lacks the
/// rights. The pages of a longer one are left untouched, and each is checked when it is accessed.
pub fn check_lendable(bytes: Destination<'_>, permission: Permission) -> Result<(), Error> {
    if bytes.is_empty() {
        return Ok(());
    }
    let address = bytes.as_source().address();
    accessible::forget(Extent::new(address as u64, bytes.len() as u64)?);
    let is_lendable = match bytes.len() < rustix::param::page_size() {
        true if permission.write => accessible::check_write(bytes).is_ok(),
        true => accessible::check_read(bytes.as_source()).is_ok(),
        false => protection::is_mapped(address, bytes.len()),
    };
    is_lendable.then_some(()).ok_or(Error::Protected)
}

/// The ranges that one peer may use, by token. Each starts at offset 0.
#[derive(Default)]
pub struct Windows(pub FxHashMap<u32, (Destination<'static>, Permission)>);

impl Windows {
    fn open(
        &self,
        at: Remote,
        len: u64,
        has_right: fn(Permission) -> bool,
    ) -> Result<Destination<'_>, Refusal> {
        let token = u32::try_from(at.key.adapter_key()).ok();
        let &(bytes, permission) =
            token.and_then(|token| self.0.get(&token)).ok_or(Refusal::StaleKey)?;
        if !has_right(permission) {
            Err(Refusal::Protected)
        } else if at.address.checked_add(len).is_none_or(|end| end > bytes.len() as u64) {
            Err(Refusal::OutOfRange)
        } else {
            Ok(bytes.part(at.address as usize, len as usize))
        }
    }
}

impl Lender for Windows {
    fn read<T>(
        &self,
        at: Remote,
        len: u64,
        act: impl FnOnce(Source<'_>) -> T,
    ) -> Result<T, Refusal> {
        self.open(at, len, |it| it.read).map(Destination::as_source).map(act)
    }

    fn write<T>(
        &self,
        at: Remote,
        len: u64,
        act: impl FnOnce(Destination<'_>) -> T,
    ) -> Result<T, Refusal> {
        self.open(at, len, |it| it.write).map(act)
    }
}
