//! Windows: their names, and which of them a peer may use.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use zerocopy::{BigEndian, FromBytes, IntoBytes, LittleEndian, U32, U64};

use super::Error;
use super::session::Token;
use crate::error::{self, Refusal};
use crate::memory::{Extent, Key, MemoryWindow, Permission, Region, Remote, Right, accessible};
use crate::rma::Link;
use crate::sys::bytes::Destination;
use crate::sys::{protection, random};

/// Names a range that one endpoint has lent to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Where it starts, as its owner counts.
    pub offset: u64,
    /// The key that the peer must show to use it.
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

    /// No two tokens have the same.
    fn fingerprint(self) -> u64 {
        self.place(0).key.fingerprint()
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

struct Lent {
    window: Window,
    bytes: Destination<'static>,
    permission: Permission,
    /// If the adapter checks the peer's accesses. Dropping it revokes the adapter's key.
    _bound: Option<MemoryWindow>,
}

/// The windows that one peer may use, by the fingerprints of their keys.
#[derive(Default)]
pub struct Windows(FxHashMap<u64, Lent>);

impl Windows {
    /// Lends `bytes` through the adapter of `link`, if that can confine a key to the one peer, and
    /// otherwise under a token that is checked here.
    pub fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        link: &mut Link<Token>,
    ) -> Result<Window, Error> {
        self.0.try_reserve(1).map_err(|_| error::Error::OutOfMemory)?;
        let (start, length) = (bytes.as_source().address() as u64, bytes.len() as u32);
        let extent = Extent::new(start, length.into())?;
        let bound =
            (length > 0).then(|| link.bind_window(extent, permission)).flatten().transpose()?;
        let window = loop {
            let window = match &bound {
                Some(bound) => break Window { offset: start, token: bound.key, length },
                // A server that mixes up its clients' windows must not hit one by chance.
                None => Window { offset: 0, token: u32::from_ne_bytes(random::bytes()?), length },
            };
            if !self.0.contains_key(&window.fingerprint()) {
                break window;
            }
        };
        self.0.insert(window.fingerprint(), Lent { window, bytes, permission, _bound: bound });
        Ok(window)
    }

    /// Takes a window back. No byte of it is touched afterwards.
    pub fn revoke(&mut self, window: Window) -> Result<(), Error> {
        match self.0.entry(window.fingerprint()) {
            Entry::Occupied(lent) if lent.get().window == window => {
                lent.remove();
                Ok(())
            }
            _ => Err(Error::NoSuch("window of this endpoint")),
        }
    }

    /// See [`Handler::open`](crate::rma::Handler::open).
    pub fn open(
        &self,
        fingerprint: u64,
        address: u64,
        len: u64,
        right: Right,
    ) -> Result<Region, Refusal> {
        let Lent { window, bytes, permission, .. } =
            self.0.get(&fingerprint).ok_or(Refusal::StaleKey)?;
        let region = Region::window(window.offset, *bytes);
        match right {
            Right::Read | Right::Update if !permission.read => Err(Refusal::Protected),
            Right::Write | Right::Update if !permission.write => Err(Refusal::Protected),
            _ if !region.contains(address, len) => Err(Refusal::OutOfRange),
            _ => Ok(region),
        }
    }
}
