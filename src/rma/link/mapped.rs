//! Accesses to memory that the channel has mapped, which are plain loads and stores.

use std::cell::Cell;

use super::Link;
use super::frame::{Kind, Tag};
use super::route::check_pages;
use super::send::{Stage, Step};
use crate::error::Refusal;
use crate::memory::{Remote, Right};
use crate::rma::{Access, Operation, Token, WordOp, store_fetched};
use crate::sys::bytes::{Destination, Source};
use crate::sys::sync::rarely;
use crate::transport::next_piece;

/// The most that is copied through a mapping at once, while the peer is kept from releasing it.
pub const LARGEST_MAPPED: usize = 4 << 20;

impl<T: Token> Link<T> {
    /// [`try_post`](Self::try_post) for an access with no message, by a mapping or not at all. Says
    /// whether it is done.
    #[inline(always)]
    pub fn try_post_mapped(&mut self, access: Access<'_>) -> bool {
        self.is_clear
            && matches!(self.route(access.into()), Ok(Stage::Mapped { .. }))
            && self.try_mapped(access)
    }

    /// Does `op` to the aligned word `at` a place, by a mapping or not at all, and gives what the word
    /// held if it `IS_FETCHING`. One that is refused is left to a post, which says why.
    ///
    /// Each instruction here counts: the fewer there are, the more cache misses of a run overlap.
    #[inline(always)]
    pub fn try_mapped_word<const IS_FETCHING: bool>(
        &mut self,
        op: WordOp,
        at: Remote,
    ) -> Option<u64> {
        if !(self.is_clear && self.overtakes_nothing()) {
            return rarely(None);
        }
        let (len, previous) = (op.size(), &Cell::new(0));
        let is_done = self.channel.with_mapped(
            at,
            len,
            Right::Update,
            #[inline(always)]
            move |word: Destination<'_>| match IS_FETCHING {
                true => previous.set(op.apply(word)),
                false => _ = op.apply(word),
            },
        );
        if is_done != Ok(true) {
            return None;
        }
        self.traffic.sent.mapped += len as u64;
        self.wake_word_waiter(at.address, len);
        Some(previous.get())
    }

    /// Does all of `access` now, if that overtakes nothing, and says whether it has.
    #[inline(always)]
    pub(super) fn try_mapped(&mut self, access: Access<'_>) -> bool {
        let Some((_, len)) = access.target() else { return false };
        len <= LARGEST_MAPPED
            && self.overtakes_nothing()
            && check_pages(access).is_ok()
            && self.access_mapped(access, 0, len) == Ok(true)
    }

    #[inline(always)]
    fn overtakes_nothing(&mut self) -> bool {
        self.transfers.is_empty()
            && (!self.has_unapplied_frames() || self.were_frames_just_applied())
    }

    #[inline(never)]
    fn were_frames_just_applied(&mut self) -> bool {
        self.pending.is_empty() && self.read_side_acknowledgement() && !self.has_unapplied_frames()
    }

    /// Does the next part of the access of `operation`.
    pub(super) fn step_mapped(
        &mut self,
        operation: Operation<'_>,
        offset: usize,
    ) -> Result<Step, Refusal> {
        let (_, total) = operation.access.target().expect("only an access is mapped");
        if !(self.transfers.is_empty() && self.may_bypass_frames()) {
            return Ok(Step::Blocked);
        }
        // A copy within this process may overlap itself, and so cannot be cut.
        let most = if self.capabilities.is_loopback { total } else { LARGEST_MAPPED };
        let len = next_piece(total - offset, most);
        Ok(match self.access_mapped(operation.access, offset, len)? {
            false => Step::Next(self.in_frames(operation.access, offset)),
            true if offset + len < total => Step::Next(Stage::Mapped { offset: offset + len }),
            true if operation.message.is_some() => Step::Next(Stage::MESSAGE),
            true => Step::Done,
        })
    }

    /// Does `len` bytes of `access` from this `offset` on, and says whether they could be mapped.
    #[inline(always)]
    fn access_mapped(
        &mut self,
        access: Access<'_>,
        offset: usize,
        len: usize,
    ) -> Result<bool, Refusal> {
        let Some((remote, _)) = access.target() else { return Ok(false) };
        let right = if let Access::Get(..) = access { Right::Read } else { Right::Write };
        let is_wanted = !self.discards_outputs;
        let is_done = self.channel.with_mapped(
            remote.offset(offset),
            len,
            right,
            #[inline(always)]
            move |there: Destination<'_>| match access {
                Access::Put(data, _) => there.land(data.bytes().part(offset, len)),
                Access::Get(into, _) if is_wanted => into.part(offset, len).land(there.as_source()),
                Access::Atomic(op, operands, _) => {
                    op.apply(operands.bytes().part(offset, len * op.arity()), there);
                }
                Access::Fetch(op, operands, _, into) => {
                    let previous = op.apply(operands.bytes(), there);
                    is_wanted.then(|| store_fetched(into, previous));
                }
                _ => {}
            },
        )?;
        if is_done {
            self.traffic.of(access).mapped += len as u64;
        }
        if is_done && matches!(access, Access::Atomic(..) | Access::Fetch(..)) {
            self.wake_word_waiter(remote.offset(offset).address, len);
        }
        Ok(is_done)
    }

    /// Wakes any thread of the peer's that sleeps on the `len` bytes which an atomic has just changed.
    #[inline(always)]
    fn wake_word_waiter(&mut self, address: u64, len: usize) {
        if self.channel.take_word_waiter(address, len) {
            self.send_empty_frame();
        }
    }

    /// Any frame wakes the peer's threads. If there is no room for this one, others are on their way.
    #[cold]
    #[inline(never)]
    fn send_empty_frame(&mut self) {
        if self.has_room_in_window() && self.send(Tag::new(Kind::Ack, 0), [0; 3], Source::EMPTY) {
            self.channel.flush(false);
        }
    }
}
