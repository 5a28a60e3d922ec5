//! One end of a connection that has several lanes, or one that is not on both ranks' home rails.

use std::collections::VecDeque;

use super::lane::{self, Lane};
use super::stripes::Stripes;
use crate::error::{Fault, Refusal};
use crate::log;
use crate::memory::{Extent, Key, Remote};
use crate::sys::bytes::Source;
use crate::transport::{
    AnyChannel, Capabilities, Channel, Frame, Header, Local, Reach, TransferEnd,
};

/// The most frames that wait for striped transfers.
const MOST_HELD: usize = 128;

/// A frame that would overtake a stripe on another lane.
struct Held {
    /// It waits for the transfers below this number.
    after: u64,
    header: Header,
    body: Vec<u8>,
}

pub struct RailsChannel {
    /// The main lane is the first.
    lanes: Vec<Lane>,
    stripes: Stripes,
    held: VecDeque<Held>,
    /// The failure of a further lane that a transfer needed, and that lane.
    failure: Option<(Fault, usize)>,
}

impl RailsChannel {
    /// The channel that these `lanes` make.
    pub fn over(mut lanes: Vec<Lane>, shortest_stripe: usize) -> AnyChannel {
        if lanes.len() == 1 && !asks_or_answers(&lanes[0]) {
            return lanes.remove(0).channel;
        }
        let stripes = Stripes::new(shortest_stripe);
        AnyChannel::new(Self { lanes, stripes, held: VecDeque::new(), failure: None })
    }

    #[inline(always)]
    fn main(&mut self) -> &mut AnyChannel {
        &mut self.lanes[0].channel
    }

    /// Goes on with the transfers, and sends the frames that have waited for them.
    fn advance_transfers(&mut self) {
        if self.failure.is_some() {
            return;
        }
        if let Err(refusal) = self.stripes.advance(&mut self.lanes) {
            self.failure = Some((refusal.into(), 0));
        }
        let (oldest, main) = (self.stripes.oldest_striped(), &mut self.lanes[0].channel);
        let mut send = |frame: &mut Held| {
            oldest.is_none_or(|it| it >= frame.after)
                && main.send(frame.header, frame.body[..].into())
        };
        if std::iter::from_fn(|| self.held.pop_front_if(&mut send)).count() > 0 {
            main.flush(false);
        }
    }

    #[cold]
    fn hold(&mut self, header: Header, body: Source<'_>) -> bool {
        let has_room = self.held.len() < MOST_HELD && self.failure.is_none();
        if has_room {
            let after = self.stripes.next_number();
            self.held.push_back(Held { after, header, body: body.to_vec() });
        }
        has_room
    }

    /// Polls a further lane, and says whether it had any work.
    fn poll_further(&mut self, number: usize, is_signalled: bool) -> bool {
        let lane = &mut self.lanes[number];
        let has_moved = lane.channel.progress(is_signalled);
        match lane.listen() {
            Ok(()) => lane.speak(),
            Err(fault) if self.stripes.needs(number) => {
                _ = self.failure.get_or_insert((fault, number))
            }
            Err(fault) => {
                log!(Info, "a further rail has failed while idle, and is given up: {fault}");
                lane.close();
            }
        }
        has_moved
    }
}

/// Whether keys are fetched over this main lane.
fn asks_or_answers(main: &Lane) -> bool {
    !(main.is_home && main.is_peer_home)
}

impl Channel for RailsChannel {
    fn capabilities(&self) -> Capabilities {
        let (main, all) = (&self.lanes[0], self.lanes[0].channel.capabilities());
        let reserved = if asks_or_answers(main) { lane::OWN_FRAMES } else { 0 };
        Capabilities {
            // With a window of one, each acknowledgement would need another.
            window: all.window.saturating_sub(reserved).max(2),
            // Such a write could not turn to frames if its key had no translation.
            copied_write_len: if main.is_peer_home { all.copied_write_len } else { 0 },
            allocates_to_receive: all.allocates_to_receive || asks_or_answers(main),
            ..all
        }
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        match self.stripes.oldest_striped().is_none() && self.held.is_empty() {
            true => self.main().send(header, body),
            false => self.hold(header, body),
        }
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        if asks_or_answers(&self.lanes[0]) {
            self.lanes[0].listen()?;
        }
        match (self.lanes[0].channel.receive()?, self.failure) {
            (None, Some((fault, _))) => Err(fault),
            (frame, _) => Ok(frame),
        }
    }

    fn advance(&mut self) {
        self.main().advance();
    }

    fn progress(&mut self, is_signalled: bool) -> bool {
        let mut has_moved = self.main().progress(is_signalled);
        for number in 1..self.lanes.len() {
            has_moved |= self.poll_further(number, is_signalled);
        }
        self.lanes[0].speak();
        self.advance_transfers();
        has_moved
    }

    fn is_busy(&self) -> bool {
        self.failure.is_some() || self.lanes.iter().any(|lane| Channel::is_busy(&*lane.channel))
    }

    fn set_watched(&mut self, watched: bool) {
        self.lanes.iter_mut().for_each(|lane| lane.channel.set_watched(watched));
    }

    fn path(&self) -> Option<String> {
        self.lanes[self.failure.map_or(0, |(_, lane)| lane)].channel.path()
    }

    fn flush(&mut self, may_batch: bool) -> bool {
        if !self.lanes[0].is_peer_home {
            self.lanes[0].speak();
        }
        self.main().flush(may_batch) || (self.stripes.oldest_striped().is_some() && self.is_busy())
    }

    fn held_frames(&self) -> u32 {
        Channel::held_frames(&*self.lanes[0].channel)
    }

    fn expects_more(&self) -> bool {
        Channel::expects_more(&*self.lanes[0].channel)
    }

    fn undelivered(&mut self) -> u64 {
        self.main().undelivered().saturating_add(self.held.len() as u64)
    }

    fn release(&mut self, acknowledged: u16, is_awaited: bool) {
        self.main().release(acknowledged, is_awaited);
    }

    fn look_ahead(&mut self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        self.main().look_ahead(&mut |frame| lane::is_own(frame.header) || visit(frame));
    }

    fn check(&self, address: u64, key: Key, len: usize) -> Result<Extent, Refusal> {
        Channel::check(&*self.lanes[0].channel, address, key, len)
    }

    fn reach(&self, key: Key) -> Reach {
        let main = &self.lanes[0];
        match Channel::reach(&*main.channel, key) {
            Reach::Direct if !main.is_peer_home && main.key(key).is_none() => Reach::Frames,
            reach => reach,
        }
    }

    fn post_transfer(
        &mut self,
        local: Local,
        remote: Remote,
        is_announced: bool,
    ) -> Result<bool, Refusal> {
        let on_main = match self.lanes[0].is_peer_home {
            true => remote,
            // The owner's processor will say what is wrong with an access that has no translation.
            false => {
                self.lanes[0].translate(remote, local.bytes().len()).ok_or(Refusal::Unpinnable)?
            }
        };
        let (ends, holds_frames) = ((local, remote, on_main), !self.held.is_empty());
        let is_taken = self.failure.is_none()
            && self.stripes.post(&mut self.lanes, ends, is_announced, holds_frames)?;
        if is_taken && self.stripes.oldest_striped().is_some() {
            self.advance_transfers();
        }
        Ok(is_taken)
    }

    fn post_copied_write(&mut self, bytes: Source<'_>, remote: Remote) -> bool {
        self.failure.is_none() && self.stripes.post_copy(&mut self.lanes[0], bytes, remote)
    }

    fn next_transfer_end(&mut self) -> Option<TransferEnd> {
        self.stripes.next_end()
    }
}
