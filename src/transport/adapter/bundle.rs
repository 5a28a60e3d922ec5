//! Several short frames in one send, which saves a work request for each.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Address;
use super::USUAL_BUFFER;
use crate::error::Fault;
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Frame, Header, WireHeader};

/// A bundle starts with this, where any other send has the tag of its one frame. A change here
/// needs a new [`WIRE_VERSION`](crate::WIRE_VERSION).
const MARK: U16 = U16::new(Header::FIRST_OWN_TAG);

/// What precedes each body in a bundle.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    len: U16,
    header: WireHeader,
}

/// The most bytes in a bundle. The buffers of every channel have room for so many.
const LONGEST: usize = USUAL_BUFFER - size_of::<Address>();

/// For a longer body, a send of its own costs little more than a second copy.
const LONGEST_BODY: usize = 256;

/// The frames that are to share the next send.
pub struct Bundle {
    bytes: Box<[u8; LONGEST]>,
    len: usize,
    frames: u32,
}

impl Default for Bundle {
    fn default() -> Self {
        let mut bytes = Box::new([0; LONGEST]);
        bytes[..size_of_val(&MARK)].copy_from_slice(MARK.as_bytes());
        Self { bytes, len: size_of_val(&MARK), frames: 0 }
    }
}

impl Bundle {
    #[inline(always)]
    pub fn frames(&self) -> u32 {
        self.frames
    }

    /// Adds a frame if it is short and there is room, and says whether so.
    #[inline(always)]
    pub fn add(&mut self, header: Header, body: Source<'_>) -> bool {
        let (start, len) = (self.len, size_of::<Entry>() + body.len());
        let may_add = body.len() <= LONGEST_BODY && start + len <= LONGEST;
        if may_add {
            let entry = Entry { header: header.into(), len: (body.len() as u16).into() };
            let (head, rest) = self.bytes[start..start + len].split_at_mut(size_of::<Entry>());
            head.copy_from_slice(entry.as_bytes());
            (self.len, self.frames) = (start + len, self.frames + 1);
            Destination::from(rest).copy_from(body);
        }
        may_add
    }

    /// Empties it, and gives the bytes to send. A lone frame needs no mark or length.
    pub fn take(&mut self) -> Source<'_> {
        let start = if self.frames == 1 { size_of_val(&MARK) + size_of::<U16>() } else { 0 };
        let len = self.len;
        (self.len, self.frames) = (size_of_val(&MARK), 0);
        self.bytes[start..len].into()
    }
}

/// The frame at this `offset` in the bytes of a `send`, and the offset of the next, which is 0 if
/// there is none. The peer need not be trusted.
#[inline(always)]
pub fn frame_at(send: Source<'_>, offset: usize) -> Result<(Frame<'_>, usize), Fault> {
    if offset == 0
        && let Some((header, body)) = send.split_value::<WireHeader>()
        && let header = Header::from(header)
        && header.tag != MARK.get()
    {
        return Ok((Frame::whole(header, body), 0));
    }
    let start = offset.max(size_of_val(&MARK)).min(send.len());
    let (Entry { header, len }, rest) =
        send.split(start).1.split_value().ok_or(Fault::Protocol("a frame is too short"))?;
    let len = usize::from(len.get());
    let after = rest.len().checked_sub(len).ok_or(Fault::Protocol("a frame is too short"))?;
    let next = if after == 0 { 0 } else { send.len() - after };
    Ok((Frame::whole(header.into(), rest.part(0, len)), next))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames_of(send: &[u8]) -> Result<Vec<(Header, Vec<u8>)>, Fault> {
        let (mut frames, mut offset) = (Vec::new(), 0);
        loop {
            let frame;
            (frame, offset) = frame_at(send.into(), offset)?;
            frames.push((frame.header, frame.body.to_vec()));
            if offset == 0 {
                return Ok(frames);
            }
        }
    }

    #[test]
    fn a_bundle_gives_its_frames_back_and_a_cut_one_no_others() {
        let (mut bundle, mut added) = (Bundle::default(), Vec::new());
        for tag in 0.. {
            let header = Header { tag, acknowledged: !tag, words: [1, 2, tag.into()] };
            let body = vec![tag as u8; usize::from(tag) * 37 % 100];
            if !bundle.add(header, body[..].into()) {
                break;
            }
            added.push((header, body));
        }
        assert!(added.len() > 20 && bundle.frames() as usize == added.len());
        let send = bundle.take().to_vec();
        assert_eq!(frames_of(&send), Ok(added.clone()));
        let whole = (0..send.len()).filter_map(|len| frames_of(&send[..len]).ok());
        assert!(whole.eq((1..added.len()).map(|count| added[..count].to_vec())));
        assert!(bundle.add(added[1].0, added[1].1[..].into()));
        let lone = [WireHeader::from(added[1].0).as_bytes(), &added[1].1].concat();
        assert_eq!(bundle.take().to_vec(), lone);
        assert!(bundle.frames() == 0 && !bundle.add(Header::default(), vec![0; 257][..].into()));
    }
}
