//! Scattered and strided transfers, at the target. The peer need not be trusted.
//!
//! A layout is checked as a whole before any of its bytes move. Its extent is opened again for each
//! frame, so a registration or a window that is released meanwhile is not touched afterwards.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use zerocopy::{FromZeros, IntoBytes};

use crate::error::{Fault, Refusal};
use crate::memory::Right;
use crate::rma::Token;
use crate::rma::link::frame::{Kind, MORE, Purpose, Tag};
use crate::rma::link::receive::Target;
use crate::rma::link::reply::Reply;
use crate::rma::link::{Handler, Link};
use crate::rma::pieces::{Entry, Layout, MOST_PIECES};
use crate::sys::bytes::{Destination, Source};
use crate::transport::Frame;

const MALFORMED: Fault = Fault::Protocol("a layout of pieces is malformed");

/// A layout, and the place where its extent starts.
struct Placed {
    layout: Layout,
    address: u64,
    key: u64,
    purpose: Purpose,
}

impl Placed {
    fn right(&self) -> Right {
        if self.purpose.is_get() { Right::Read } else { Right::Write }
    }

    /// Has `act` use the extent, whatever its pages allow. It must not allocate.
    fn with_extent<R>(
        &self,
        handler: &impl Handler,
        act: impl FnOnce(Destination<'_>) -> R,
    ) -> Result<R, Refusal> {
        let len = self.layout.extent_len();
        let region = handler.open(self.key, self.address, len as u64, self.right())?;
        Ok(act(region.unchecked(self.address, len)))
    }
}

/// The layouts that the peer has sent.
#[derive(Default)]
pub struct Layouts {
    /// As much as has come of one that takes several frames.
    arriving: Vec<Entry>,
    /// One whose pages have been checked up to this offset. Its last frame is still in the channel.
    checking: Option<(Placed, usize)>,
    /// That of the put whose stream is arriving.
    put: Option<Placed>,
    /// That of each [`Reply::Stream`], in order, and how many entries they have.
    gets: VecDeque<Placed>,
    entries_of_gets: usize,
}

impl Layouts {
    /// Whether the next poll has more pages to check.
    #[inline(always)]
    pub fn is_checking(&self) -> bool {
        self.checking.is_some()
    }

    /// Adds the entries in `body`. Memory grows only with what has arrived.
    fn append(&mut self, body: Source<'_>) -> Result<(), Fault> {
        let (before, count) = (self.arriving.len(), body.len() / size_of::<Entry>());
        if !body.len().is_multiple_of(size_of::<Entry>()) {
            return Err(MALFORMED);
        }
        if self.entries_of_gets + before + count > MOST_PIECES {
            return Err(Fault::Protocol("it describes too many pieces at once"));
        }
        self.gets.try_reserve(1).and(self.arriving.try_reserve(count)).or(Err(Fault::Exhausted))?;
        self.arriving.resize(before + count, Entry::new_zeroed());
        Destination::from(self.arriving[before..].as_mut_bytes()).copy_from(body);
        Ok(())
    }

    /// Takes a [`Kind::Scatter`], or as much of it as has come.
    pub fn scatter(
        &mut self,
        Frame { header, body, offset, missing }: Frame<'_>,
        handler: &impl Handler,
    ) -> Result<Result<(), Refusal>, Fault> {
        if offset + body.len() + missing == 0 {
            (self.arriving, self.put) = Default::default();
            return Ok(Ok(()));
        }
        let start = (header.words[1] as usize).saturating_add(offset);
        let end = start.saturating_add(body.len());
        let fits = |put: &&Placed| end.saturating_add(missing) <= put.layout.len();
        let put = self.put.as_ref().filter(fits);
        let put = put.ok_or(Fault::Protocol("it sends pieces that it has not described"))?;
        let outcome = put.with_extent(handler, |extent| put.layout.scatter(extent, start, body));
        self.put.take_if(|put| outcome.is_err() || end == put.layout.len());
        Ok(outcome)
    }

    /// Lets `receive` fill the start of a `range` of the stream that is arriving, unless its pieces
    /// are below the `shortest`, and says how many bytes it did. [`scatter`](Self::scatter) must just
    /// have accepted their frame.
    #[inline(never)]
    pub fn place(
        &mut self,
        range: Range<usize>,
        shortest: usize,
        handler: &impl Handler,
        receive: impl FnOnce(&[Destination<'_>]) -> Result<usize, Refusal>,
    ) -> Result<usize, Refusal> {
        let Some(put) = &self.put else { return Ok(0) };
        let placed = put.with_extent(handler, |extent| {
            let parts = put.layout.unpacked_parts(range, shortest, |at, len| extent.part(at, len));
            parts.map_or(Ok(0), |parts| receive(&parts))
        });
        placed.flatten().inspect_err(|_| self.put = None)
    }
}

impl Target {
    /// Takes a [`Kind::Layout`], and says whether that is done. If not, it must be offered again at a
    /// later poll, so that a large layout does not keep other peers waiting.
    pub(in crate::rma::link) fn take_layout(
        &mut self,
        tag: Tag,
        [block, address, key]: [u64; 3],
        body: Source<'_>,
        handler: &impl Handler,
    ) -> Result<bool, Fault> {
        let layouts = &mut self.layouts;
        let (placed, offset) = match layouts.checking.take() {
            Some(unfinished) => unfinished,
            None => {
                let purpose = Purpose::from_repr(tag.code()).ok_or(MALFORMED)?;
                layouts.put = None;
                layouts.append(body)?;
                if tag.has(MORE) {
                    return Ok(true);
                }
                let layout = Layout::new(block, mem::take(&mut layouts.arriving));
                let layout = layout.ok().filter(|it| it.len() > 0).ok_or(MALFORMED)?;
                (Placed { layout, address, key, purpose }, 0)
            }
        };
        let range = placed.layout.next_check(offset);
        let check = |extent: Destination<'_>| {
            placed.layout.check_pages(extent.as_source(), range.clone(), placed.right())
        };
        match (placed.with_extent(handler, check).flatten(), placed.purpose) {
            (Ok(()), _) if range.end < placed.layout.len() => {
                layouts.checking = Some((placed, range.end));
                return Ok(false);
            }
            (Ok(()), Purpose::Put) => layouts.put = Some(placed),
            (Err(refusal), Purpose::Put) => self.spoiled = Some(refusal),
            (Ok(()), Purpose::Get) => {
                layouts.entries_of_gets += placed.layout.description().1.len();
                layouts.gets.push_back(placed);
                self.add_reply(Reply::Stream { offset: 0 })?;
            }
            (verdict, _) => self.add_reply(Reply::Value(verdict.map(|()| 0)))?,
        }
        Ok(true)
    }
}

impl<T: Token> Link<T> {
    /// Sends the next frame of the stream that answers the oldest get of pieces, and gives what is
    /// left of that reply, unless there is no room.
    #[inline(never)]
    pub(in crate::rma::link) fn send_stream_reply(
        &mut self,
        offset: usize,
        handler: &impl Handler,
    ) -> Option<Option<Reply>> {
        self.prepare_staging();
        let get = self.target.layouts.gets.pop_front().expect("each such reply has one");
        let tags = [true, false].map(|has_more| Tag::new(Kind::Reply, 0).with(MORE, has_more));
        let sent = get.with_extent(handler, |extent| {
            self.send_gathered(tags, [0; 3], (&get.layout, extent.as_source()), offset)
        });
        let left = match sent {
            Ok(None) => None,
            Ok(Some(offset)) => {
                Some((offset < get.layout.len()).then_some(Reply::Stream { offset }))
            }
            Err(refusal) => Some(Some(Reply::Value(Err(refusal)))),
        };
        let layouts = &mut self.target.layouts;
        match left {
            None | Some(Some(Reply::Stream { .. })) => layouts.gets.push_front(get),
            Some(_) => layouts.entries_of_gets -= get.layout.description().1.len(),
        }
        left
    }
}
