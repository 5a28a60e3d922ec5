//! Dividing long transfers among lanes, and keeping the order that one lane would have kept.
//!
//! An adapter acknowledges a write before the data has crossed its host's bus, and nothing orders
//! two adapters. So where there are several lanes, every part of a long put is *confirmed* by a read.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::MOST_LANES;
use super::lane::Lane;
use crate::error::Refusal;
use crate::memory::{Extent, Remote};
use crate::sys::bytes::Source;
use crate::transport::{LAST_WORD, Local, TransferEnd};

/// The most striped transfers that run at once. The id of the oldest is sent behind the main lane's
/// stripes of all the others.
const MOST_STRIPED: usize = 4;

/// Stripes start a multiple of this apart, so that none divides a cache line of an aligned buffer.
const ALIGNMENT: usize = 64;

/// A bit for each lane.
type LaneSet = u8;
const MAIN: LaneSet = 1;

/// Which other transfers one may run beside, on other lanes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// None.
    Ordered,
    /// Its like, since each has a frame that follows it.
    AnnouncedPut,
    /// Its like. A short get may be of a flag that says whether a long one's data is valid.
    LongGet,
}

struct Transfer {
    class: Class,
    /// What it writes, at the peer or here.
    written: Extent,
    /// The span of the earlier short puts, which are in the peer's memory once it has ended.
    confirms: Option<Extent>,
    lanes: LaneSet,
    /// The lanes on which a part has yet to end.
    running: LaneSet,
    end: TransferEnd,
}

impl Transfer {
    /// One that runs on the main lane, and writes `len` bytes from `start` on.
    fn new(class: Class, start: u64, len: usize) -> Self {
        let written = Extent { start, end: start.saturating_add(len as u64) };
        Self {
            class,
            written,
            confirms: None,
            lanes: MAIN,
            running: MAIN,
            end: TransferEnd::Landed,
        }
    }

    fn is_striped(&self) -> bool {
        self.lanes != MAIN
    }

    fn may_run_beside(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.written, other.written);
        // Those that are divided alike write each byte by the same lane.
        let keep_order = (self.lanes == other.lanes && ours == theirs) || !ours.overlaps(theirs);
        (self.lanes | other.lanes == MAIN)
            || (self.class == other.class && self.class != Class::Ordered && keep_order)
    }
}

#[derive(Clone, Copy)]
struct Part {
    lane: usize,
    local: Local,
    remote: Remote,
}

/// The direct transfers of one channel, which are numbered from 0.
pub struct Stripes {
    shortest: usize,
    /// Those that have not been reported, oldest first.
    transfers: VecDeque<Transfer>,
    reported: u64,
    /// The numbers of the striped ones that have not ended, oldest first.
    striped: ArrayVec<u64, MOST_STRIPED>,
    /// The stripes of the newest that their lanes have had no room for.
    unposted: ArrayVec<Part, MOST_LANES>,
    /// Its last word, if that must wait for all the rest.
    last_word: Option<Part>,
    /// The span of the short puts since the last long transfer.
    unconfirmed: Option<Extent>,
}

impl Stripes {
    /// A transfer has at most one stripe for each `shortest` bytes, which are at least a word.
    pub fn new(shortest: usize) -> Self {
        let (transfers, reported, striped, unposted, last_word, unconfirmed) = Default::default();
        Self { shortest, transfers, reported, striped, unposted, last_word, unconfirmed }
    }

    /// The number of the oldest striped transfer that has not ended.
    #[inline]
    pub fn oldest_striped(&self) -> Option<u64> {
        self.striped.first().copied()
    }

    pub fn next_number(&self) -> u64 {
        self.reported + self.transfers.len() as u64
    }

    /// Whether any transfer still needs this `lane`.
    pub fn needs(&self, lane: usize) -> bool {
        self.transfers.iter().any(|it| it.running & 1 << lane != 0)
            || self.unposted.iter().any(|part| part.lane == lane)
    }

    /// See [`post_copied_write`](crate::transport::Channel::post_copied_write).
    pub fn post_copy(&mut self, main: &mut Lane, bytes: Source<'_>, remote: Remote) -> bool {
        let transfer = Transfer::new(Class::AnnouncedPut, remote.address, bytes.len());
        let is_posted = self.may_start(&transfer) && main.channel.post_copied_write(bytes, remote);
        if is_posted {
            self.note_short_put(transfer.written);
            self.transfers.push_back(transfer);
        }
        is_posted
    }

    fn note_short_put(&mut self, written: Extent) {
        let Extent { start, end } = self.unconfirmed.unwrap_or(written);
        self.unconfirmed =
            Some(Extent { start: start.min(written.start), end: end.max(written.end) });
    }

    /// See [`post_transfer`](crate::transport::Channel::post_transfer). The main lane knows `remote`
    /// as `on_main`. If the channel `holds_frames`, only a transfer that may pass them is taken.
    pub fn post(
        &mut self,
        lanes: &mut [Lane],
        (local, remote, on_main): (Local, Remote, Remote),
        is_announced: bool,
        holds_frames: bool,
    ) -> Result<bool, Refusal> {
        let (bytes, mut places) = (local.bytes(), ArrayVec::<_, MOST_LANES>::new());
        let is_long = bytes.len() >= 2 * self.shortest && lanes.len() > 1;
        let (class, start) = match local {
            Local::Put(_) if is_announced => (Class::AnnouncedPut, remote.address),
            Local::Put(_) => (Class::Ordered, remote.address),
            Local::Get(_) if is_long => (Class::LongGet, bytes.address() as u64),
            Local::Get(_) => (Class::Ordered, bytes.address() as u64),
        };
        places.push((0, on_main));
        let end = remote.address.saturating_add(bytes.len() as u64);
        let meets = |span: Option<Extent>| {
            span.is_some_and(|it| it.overlaps(Extent { start: remote.address, end }))
        };
        // Only the main lane is sure to come after a put that has not been confirmed.
        if is_long && !meets(self.unconfirmed) {
            self.add_further_lanes(lanes, local, remote, &mut places);
        }
        let mut transfer = Transfer::new(class, start, bytes.len());
        transfer.lanes = places.iter().fold(0, |all, (lane, _)| all | 1 << lane);
        let is_early = transfer.is_striped()
            && self.transfers.iter().any(|it| it.running != 0 && meets(it.confirms));
        if is_early || !self.may_start(&transfer) || (holds_frames && class == Class::Ordered) {
            return Ok(false);
        }
        if !transfer.is_striped() {
            lanes[0].channel.set_confirms_puts(is_long);
            if !lanes[0].channel.post_transfer(local, on_main, is_announced)? {
                return Ok(false);
            }
        }
        match local {
            _ if is_long => transfer.confirms = self.unconfirmed.take(),
            Local::Put(_) => self.note_short_put(transfer.written),
            Local::Get(_) => {}
        }
        if !transfer.is_striped() {
            self.transfers.push_back(transfer);
            return Ok(true);
        }
        let body = bytes.len() - if class == Class::Ordered { LAST_WORD } else { 0 };
        let share = body / places.len();
        let share = if share < ALIGNMENT { share } else { share - share % ALIGNMENT };
        let part = |(lane, remote): (usize, Remote), offset, end: usize| Part {
            lane,
            local: local.part(offset, end - offset),
            remote: remote.offset(offset),
        };
        let end_of = |index| if index + 1 == places.len() { body } else { (index + 1) * share };
        let parts = places.iter().enumerate().map(|(at, &it)| part(it, at * share, end_of(at)));
        self.unposted = parts.collect();
        self.last_word = (body < bytes.len()).then(|| part(places[0], body, bytes.len()));
        self.striped.push(self.next_number());
        self.transfers.push_back(Transfer { running: 0, ..transfer });
        Ok(true)
    }

    /// Adds the lanes that can reach both ends, each with its name for `remote`.
    #[cold]
    fn add_further_lanes(
        &self,
        lanes: &mut [Lane],
        local: Local,
        remote: Remote,
        places: &mut ArrayVec<(usize, Remote), MOST_LANES>,
    ) {
        let len = local.bytes().len();
        if !lanes[0].has_pinned(local) {
            return;
        }
        let usable = lanes.iter_mut().enumerate().skip(1).filter_map(|(number, lane)| {
            let translated = lane.translate(remote, len);
            lane.speak();
            translated.filter(|_| lane.has_pinned(local)).map(|it| (number, it))
        });
        places.extend(usable.take(len / self.shortest - 1));
    }

    fn may_start(&mut self, transfer: &Transfer) -> bool {
        let is_alone = self.striped.is_empty() && !transfer.is_striped();
        let may_join = || {
            let mut running = self.transfers.iter().filter(|it| it.running != 0);
            self.unposted.is_empty()
                && self.last_word.is_none()
                && !(self.striped.is_full() && transfer.is_striped())
                && running.all(|it| transfer.may_run_beside(it))
        };
        (is_alone || may_join()) && self.transfers.try_reserve(1).is_ok()
    }

    /// Collects the ends of parts, and posts those that may go now.
    pub fn advance(&mut self, lanes: &mut [Lane]) -> Result<(), Refusal> {
        for (number, lane) in lanes.iter_mut().enumerate() {
            let running = self.transfers.iter_mut().filter(|it| it.running & 1 << number != 0);
            for (transfer, end) in
                running.zip(std::iter::from_fn(|| lane.channel.next_transfer_end()))
            {
                transfer.running &= !(1 << number);
                if transfer.end == TransferEnd::Landed {
                    transfer.end = end;
                }
            }
        }
        if self.striped.is_empty() {
            return Ok(());
        }
        let newest = self.transfers.back_mut().expect("a striped transfer has not been reported");
        if newest.running == 0 && self.unposted.is_empty() {
            self.unposted.extend(self.last_word.take());
        }
        for index in (0..self.unposted.len()).rev() {
            let Part { lane, local, remote } = self.unposted[index];
            let channel = &mut lanes[lane].channel;
            channel.set_confirms_puts(true);
            if channel.post_transfer(local, remote, true)? {
                channel.flush(false);
                newest.running |= 1 << lane;
                self.unposted.remove(index);
            }
        }
        while self.oldest_striped().is_some_and(|number| self.has_ended(number)) {
            self.striped.remove(0);
        }
        Ok(())
    }

    fn has_ended(&self, number: u64) -> bool {
        let is_posted = self.unposted.is_empty() && self.last_word.is_none();
        self.transfers.get((number - self.reported) as usize).is_some_and(|it| it.running == 0)
            && (is_posted || number + 1 < self.next_number())
    }

    /// Takes the end of the oldest, if [`advance`](Self::advance) has found it.
    pub fn next_end(&mut self) -> Option<TransferEnd> {
        let has_ended = self.has_ended(self.reported);
        self.reported += u64::from(has_ended);
        self.transfers.pop_front_if(|_| has_ended).map(|transfer| transfer.end)
    }
}
