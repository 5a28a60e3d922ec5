//! Windows: their names, and which of them a peer may use.

use std::collections::hash_map::Entry;
use std::ptr;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use zerocopy::{BigEndian, FromBytes, IntoBytes, LittleEndian, U32, U64};

use super::session::Token;
use super::{Error, Registration};
use crate::error::{self, Refusal};
use crate::memory::{Extent, Key, MemoryWindow, Permission, Region, Remote, Right, accessible};
use crate::rma::Link;
use crate::sys::bytes::Destination;
use crate::sys::{protection, random};

/// The bits of a window's offset from this one up, which no address uses, are its *generation*. That
/// says which channel's adapter knows the token. Through any other, the window is reached by frames,
/// which the owner's library checks.
const ADDRESS_BITS: u32 = 57;

/// A connection's channels have the generations below this in turn.
const GENERATIONS: u64 = 32;

/// The generation of a window that no adapter knows.
const UNBOUND: u64 = GENERATIONS;

/// Names a range that one endpoint has lent to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Where it starts, as its owner counts.
    pub offset: u64,
    /// The key that the peer must show to use it.
    pub token: u32,
    /// How many bytes it has, or all ones if that does not fit.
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

    fn new(generation: u64, address: u64, token: u32, len: usize) -> Self {
        let offset = generation << ADDRESS_BITS | address;
        Self { offset, token, length: len.try_into().unwrap_or(u32::MAX) }
    }

    /// How many bytes it has, unless only its owner can tell.
    pub fn known_len(self) -> Option<u64> {
        (self.length != u32::MAX).then_some(self.length.into())
    }

    /// How many bytes an access may be sent for. The owner checks the true bound.
    pub(super) fn reach(self) -> u64 {
        self.known_len().unwrap_or(1 << ADDRESS_BITS)
    }

    fn fingerprint(self) -> u64 {
        self.place(0).key.fingerprint()
    }

    /// The place that a link knows byte `at` by. The id of its key is the generation.
    pub fn place(self, at: u64) -> Remote {
        let key = Key { id: self.offset >> ADDRESS_BITS, ..Key::NONE };
        let start = self.offset % (1 << ADDRESS_BITS);
        Remote { address: start + at, key: key.with_adapter_key(self.token.into()) }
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
    /// What it is a part of, if anything.
    registration: Option<Arc<Registration>>,
    /// If the adapter checks the peer's accesses. Dropping it revokes the adapter's key.
    bound: Option<MemoryWindow>,
}

/// The windows that one peer may use.
#[derive(Default)]
pub struct Windows {
    /// By the fingerprints of their keys.
    lent: FxHashMap<u64, Lent>,
    /// That of the present channel.
    generation: u64,
}

impl Windows {
    /// `link` has got a channel. If that `is_replacement`, the windows so far are unknown to its
    /// adapter, and need their pins no longer.
    pub fn start_generation(&mut self, link: &mut Link<Token>, is_replacement: bool) {
        self.generation = (self.generation + u64::from(is_replacement)) % GENERATIONS;
        self.lent.values_mut().for_each(|lent| lent.bound = None);
        link.channel().set_window_generation(self.generation);
    }

    /// Lends `bytes` through the adapter of `link`, if that can confine a key to the one peer, and
    /// otherwise under a token that is checked here.
    pub fn lend(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        link: &mut Link<Token>,
    ) -> Result<Window, Error> {
        self.reserve()?;
        let extent = Extent::new(bytes.as_source().address() as u64, bytes.len() as u64)?;
        let bound = (!bytes.is_empty()).then(|| link.bind_window(extent, permission)).flatten();
        let Some(bound) = bound.transpose()? else {
            return self.lend_checked(bytes, permission, None);
        };
        let window = Window::new(self.generation, extent.start, bound.key, bytes.len());
        Ok(self.add(Lent { window, bytes, permission, registration: None, bound: Some(bound) }))
    }

    /// Lends `bytes`, which may be part of a `registration`, under a token that is checked here.
    pub fn lend_checked(
        &mut self,
        bytes: Destination<'static>,
        permission: Permission,
        registration: Option<Arc<Registration>>,
    ) -> Result<Window, Error> {
        self.reserve()?;
        loop {
            // A server that mixes up its clients' windows must not hit one by chance.
            let token = u32::from_ne_bytes(random::bytes()?);
            let window = Window::new(UNBOUND, 0, token, bytes.len());
            if !self.lent.contains_key(&window.fingerprint()) {
                return Ok(self.add(Lent { window, bytes, permission, registration, bound: None }));
            }
        }
    }

    fn reserve(&mut self) -> Result<(), error::Error> {
        self.lent.try_reserve(1).map_err(|_| error::Error::OutOfMemory)
    }

    fn add(&mut self, lent: Lent) -> Window {
        let window = lent.window;
        self.lent.insert(window.fingerprint(), lent);
        window
    }

    /// Takes back every window that is part of `registration`.
    pub fn revoke_all_of(&mut self, registration: &Registration) {
        let is_it = |other: &Registration| ptr::eq(other, registration);
        self.lent.retain(|_, lent| !lent.registration.as_deref().is_some_and(is_it));
    }

    /// Takes a window back. No byte of it is touched afterwards.
    pub fn revoke(&mut self, window: Window) -> Result<(), Error> {
        match self.lent.entry(window.fingerprint()) {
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
            self.lent.get(&fingerprint).ok_or(Refusal::StaleKey)?;
        let region = Region::window(window.place(0).address, *bytes);
        match right {
            Right::Read | Right::Update if !permission.read => Err(Refusal::Protected),
            Right::Write | Right::Update if !permission.write => Err(Refusal::Protected),
            _ if !region.contains(address, len) => Err(Refusal::OutOfRange),
            _ => Ok(region),
        }
    }
}
