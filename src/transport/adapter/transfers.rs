//! Turning direct transfers into the adapter's writes and reads, as room and order allow.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::AdapterTransport;
use super::bounce::Bounce;
use super::completion_queue::CompletionQueue;
use super::driver::{Action, Target};
use super::send_queue::SendQueue;
use crate::error::Refusal;
use crate::memory::{Extent, Pin, RecentPins, Remote, accessible};
use crate::sys::bytes::Source;
use crate::transport::{LAST_WORD, Local, next_piece};

/// A transfer that is not all staged.
struct Unstaged {
    local: Local,
    target: Target,
    /// None is needed for what goes inline.
    pin: Option<Arc<Pin>>,
    /// That of the pin, or of the bounce buffer.
    key: Option<u64>,
    staged: usize,
    /// It goes in several pieces. Its last byte is read first, so that nothing is written if its
    /// end is outside the peer's registration.
    needs_probe: bool,
    /// Its last byte is read afterwards. The peer's adapter answers only once it has placed the data.
    needs_confirmation: bool,
    /// Its last word is a write of its own, since the adapter may place one write in any order.
    has_last_word_apart: bool,
    is_announced: bool,
}

fn extent_of(bytes: Source<'_>) -> Extent {
    let start = bytes.address() as u64;
    Extent { start, end: start + bytes.len() as u64 }
}

/// The direct transfers of one channel. Its numbers are marks in the send queue.
#[derive(Default)]
pub struct Transfers {
    /// See [`set_confirms_puts`](crate::transport::Channel::set_confirms_puts).
    pub confirms_puts: bool,
    /// The transfer that is being staged. There is one at a time, which keeps them in order.
    unstaged: Option<Unstaged>,
    /// The mark at which each fully staged transfer ends.
    ends: VecDeque<u64>,
    bounce: Bounce,
    recent_pins: RecentPins,
    last_read: u64,
    last_write: u64,
    /// The latest write that is too long for the adapter to keep in order.
    last_long_write: u64,
    /// Where work is not in order: the mark and the target of each write that may be running.
    writes: VecDeque<(u64, Range<u64>)>,
    /// Likewise the mark, the destination and the peer's address of each read.
    reads: VecDeque<(u64, Extent, u64)>,
}

impl Transfers {
    pub fn is_staging(&self) -> bool {
        self.unstaged.is_some()
    }

    /// Whether the adapter may still be using the application's memory.
    pub fn are_running(&self, queue: &SendQueue) -> bool {
        !queue.has_reached(self.last_read.max(self.last_write))
    }

    /// Forgets the oldest if it has ended, and says whether it had.
    pub fn pop_ended(&mut self, queue: &SendQueue) -> bool {
        let ended = self.ends.pop_front_if(|&mut end| queue.has_reached(end));
        ended.inspect(|_| self.bounce.note_end()).is_some()
    }

    /// Starts staging a transfer, but only if it can now. One that waited here would hold its pin,
    /// and so hold up unregistering.
    pub fn accept(
        &mut self,
        (local, remote): (Local, Remote),
        is_announced: bool,
        (queue, completion_queue): (&mut SendQueue, &CompletionQueue),
        transport: &AdapterTransport,
    ) -> Result<bool, Refusal> {
        let apart = is_announced.then_some(remote.address);
        if self.is_staging()
            || !self.may_stage(local, apart, queue)
            || self.must_await_read(local, remote, queue)
        {
            return Ok(false);
        }
        let (bytes, capacity) = (local.bytes(), &queue.capacity);
        let is_get = matches!(local, Local::Get(_));
        let is_inline = !is_get && capacity.may_write_inline(bytes.len());
        let bounced = match capacity.has_windows && !is_inline {
            // SAFETY: a transfer ends only when its work has, and the queue stops before this is dropped.
            true => unsafe { self.bounce.substitute(local, self.ends.len(), transport) }?,
            false => None,
        };
        let pin = match bounced {
            _ if is_inline => accessible::check_read(bytes).map(|()| None)?,
            Some(_) => None,
            None => Some(transport.pin_for_transfer(bytes, is_get, &mut self.recent_pins)?),
        };
        // A write to a window stays whole where it can, so that a refused one changes nothing. A
        // probe could not see to that, because the window may forbid reading.
        let may_cut = !is_get && !capacity.has_windows;
        let transfer = Unstaged {
            local: bounced.map_or(local, |(substitute, _)| substitute),
            target: remote.into(),
            key: bounced.map(|(_, key)| key).or(pin.as_ref().map(|pin| pin.local_key)),
            pin,
            staged: 0,
            needs_probe: may_cut && bytes.len() > capacity.longest_transfer,
            needs_confirmation: may_cut && self.confirms_puts,
            has_last_word_apart: may_cut && !is_announced,
            is_announced,
        };
        self.stage_pieces(transfer, queue, completion_queue);
        Ok(true)
    }

    /// Stages an announced write of a copy of `bytes`, if it can start now, and says whether so.
    pub fn stage_copy(&mut self, bytes: Source<'_>, remote: Remote, queue: &mut SendQueue) -> bool {
        let may_stage = !self.is_staging()
            && self.may_stage_bytes(bytes.len(), false, Some(remote.address), queue);
        if may_stage {
            let mark = queue.stage_copy(bytes, remote.into());
            self.note_write(mark, remote.address, bytes.len(), queue);
            queue.signal();
            self.ends.push_back(mark);
        }
        may_stage
    }

    /// Fails for an access that no adapter could allow.
    pub fn check(remote: Remote, len: usize, queue: &SendQueue) -> Result<(), Refusal> {
        if remote.key.adapter_key() > queue.capacity.largest_key {
            return Err(Refusal::StaleKey);
        }
        Extent::new(remote.address, len as u64).map(drop).map_err(|_| Refusal::OutOfRange)
    }

    /// Whether the adapter keeps the pieces of a transfer of `len` bytes behind earlier ones that
    /// are as short.
    fn is_ordered(len: usize, queue: &SendQueue) -> bool {
        len.min(queue.capacity.longest_transfer) <= queue.capacity.longest_ordered
    }

    fn may_stage(&self, local: Local, apart: Option<u64>, queue: &SendQueue) -> bool {
        self.may_stage_bytes(local.bytes().len(), matches!(local, Local::Get(_)), apart, queue)
    }

    /// Whether an earlier read could overwrite what this one reads, with other bytes.
    #[inline]
    fn must_await_read(&self, local: Local, remote: Remote, queue: &SendQueue) -> bool {
        let Local::Get(into) = local else { return false };
        let into = extent_of(into.as_source());
        let differs = |other: Extent, from: u64| {
            other.start.wrapping_sub(from) != into.start.wrapping_sub(remote.address)
        };
        let is_in_the_way = |&(mark, other, from): &(u64, Extent, u64)| {
            !queue.has_reached(mark) && other.overlaps(into) && differs(other, from)
        };
        self.reads.iter().any(is_in_the_way)
            || self.bounce.destination().is_some_and(|it| extent_of(it.as_source()).overlaps(into))
    }

    /// Whether there is room for a piece of a transfer, and it would overtake no earlier one. A put
    /// that is announced has only to keep `apart` from the writes that overlap it at that address.
    fn may_stage_bytes(
        &self,
        len: usize,
        is_get: bool,
        apart: Option<u64>,
        queue: &SendQueue,
    ) -> bool {
        let is_ordered = Self::is_ordered(len, queue) && (!is_get || queue.capacity.orders_reads);
        let write = if is_ordered { self.last_long_write } else { self.last_write };
        let is_apart = |start: u64| {
            let overlaps =
                |other: &Range<u64>| other.start < start + len as u64 && start < other.end;
            !self.writes.iter().any(|(mark, range)| !queue.has_reached(*mark) && overlaps(range))
        };
        queue.has_room()
            && (is_get || queue.has_reached(self.last_read))
            && (queue.capacity.in_order
                || queue.has_reached(write)
                || !is_get && apart.is_some_and(is_apart))
    }

    /// A write of `len` bytes to `address` has been staged up to this `mark`.
    fn note_write(&mut self, mark: u64, address: u64, len: usize, queue: &SendQueue) {
        self.last_write = mark;
        if !Self::is_ordered(len, queue) {
            self.last_long_write = mark;
        }
        if !queue.capacity.in_order {
            while self.writes.pop_front_if(|(mark, _)| queue.has_reached(*mark)).is_some() {}
            self.writes.push_back((mark, address..address + len as u64));
        }
    }

    /// Stages as many pieces as may go now.
    #[inline(always)]
    pub fn stage(&mut self, queue: &mut SendQueue, completion_queue: &CompletionQueue) {
        if self.is_staging() {
            self.stage_more(queue, completion_queue);
        }
    }

    #[inline(never)]
    fn stage_more(&mut self, queue: &mut SendQueue, completion_queue: &CompletionQueue) {
        let Some(transfer) = self.unstaged.take() else { return };
        match self.may_stage_next(&transfer, queue) {
            true => self.stage_pieces(transfer, queue, completion_queue),
            false => self.unstaged = Some(transfer),
        }
    }

    fn may_stage_next(&self, transfer: &Unstaged, queue: &SendQueue) -> bool {
        let Unstaged { local, target, staged, is_announced, .. } = *transfer;
        let rest = local.part(staged, local.bytes().len() - staged);
        self.may_stage(rest, is_announced.then_some(target.address + staged as u64), queue)
    }

    /// Stages the next piece of `transfer`, which may go now, and as many more as may.
    #[inline(always)]
    fn stage_pieces(
        &mut self,
        mut transfer: Unstaged,
        queue: &mut SendQueue,
        completion_queue: &CompletionQueue,
    ) {
        loop {
            self.stage_piece(&mut transfer, queue, completion_queue);
            if transfer.staged == transfer.local.bytes().len() && !transfer.needs_confirmation {
                return;
            }
            if !self.may_stage_next(&transfer, queue) {
                return self.unstaged = Some(transfer);
            }
        }
    }

    #[inline(always)]
    fn stage_piece(
        &mut self,
        transfer: &mut Unstaged,
        queue: &mut SendQueue,
        completion_queue: &CompletionQueue,
    ) {
        let Unstaged { local, target, staged, .. } = *transfer;
        let (capacity, rest) = (queue.capacity, local.bytes().len() - staged);
        let at = |offset| Target { address: target.address + offset as u64, ..target };
        if std::mem::take(&mut transfer.needs_probe) {
            self.last_read = queue.stage_probe(at(rest - 1));
            return queue.signal();
        }
        if rest == 0 {
            // Nothing uses the byte, so later writes need not wait for this read.
            (self.last_write, transfer.needs_confirmation) =
                (queue.stage_probe(at(staged - 1)), false);
            self.ends.push_back(self.last_write);
            return queue.signal();
        }
        let len = match transfer.has_last_word_apart && rest > LAST_WORD {
            true => (rest - LAST_WORD).min(capacity.longest_transfer),
            false => next_piece(rest, capacity.longest_transfer),
        };
        let (bytes, key) = (local.bytes().part(staged, len), transfer.key);
        if let Local::Get(_) = local {
            self.last_read = queue.stage(Action::Read(at(staged)), bytes, key);
            if !capacity.in_order {
                while self.reads.pop_front_if(|(mark, ..)| queue.has_reached(*mark)).is_some() {}
                self.reads.push_back((self.last_read, extent_of(bytes), at(staged).address));
            }
        } else {
            let key = key.filter(|_| !capacity.may_write_inline(len));
            let mark = queue.stage(Action::Write(at(staged)), bytes, key);
            self.note_write(mark, at(staged).address, len, queue);
        }
        transfer.staged += len;
        // Where work ends in order, the last piece's completion implies the others'.
        if len == rest || !capacity.in_order {
            queue.signal();
            let pin = if len == rest { transfer.pin.take() } else { transfer.pin.clone() };
            pin.into_iter().for_each(|pin| completion_queue.keep_pin(queue.latest_slot(), pin));
        }
        if len == rest && !transfer.needs_confirmation {
            self.ends.push_back(self.last_read.max(self.last_write));
        }
    }
}
