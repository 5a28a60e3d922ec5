//! Frames that travel as the 32 bits of immediate data of the write before them.
//!
//! A put with a short id is then one work request and one message on the wire. Such a frame has no
//! body, only a first word, and the tag of the frame before it.

use crate::transport::Header;

/// The low bits say how many more frames are acknowledged, and the rest are the word.
const WORD_SHIFT: u32 = u8::BITS;

/// What both ends remember of the previous frame in one direction.
#[derive(Clone, Copy, Default)]
pub struct Previous {
    tag: u16,
    acknowledged: u16,
}

impl From<Header> for Previous {
    #[inline(always)]
    fn from(Header { tag, acknowledged, .. }: Header) -> Self {
        Self { tag, acknowledged }
    }
}

impl Previous {
    /// The immediate data that stands for the next frame's `header`, if any can.
    #[inline]
    pub fn abbreviate(self, header: Header) -> Option<u32> {
        let Header { tag, acknowledged, words: [word, 0, 0] } = header else { return None };
        let more = u8::try_from(acknowledged.wrapping_sub(self.acknowledged)).ok()?;
        (tag == self.tag && word >> (u32::BITS - WORD_SHIFT) == 0)
            .then_some((word as u32) << WORD_SHIFT | u32::from(more))
    }

    /// The opposite of [`abbreviate`](Self::abbreviate).
    #[inline]
    pub fn expand(self, immediate: u32) -> Header {
        Header {
            tag: self.tag,
            acknowledged: self.acknowledged.wrapping_add((immediate as u8).into()),
            words: [(immediate >> WORD_SHIFT).into(), 0, 0],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_header_that_can_be_restored_is_abbreviated() {
        let previous = Previous { tag: 7, acknowledged: u16::MAX };
        let restored = |tag, acknowledged, words| {
            let header = Header { tag, acknowledged, words };
            previous.abbreviate(header).map(|immediate| previous.expand(immediate) == header)
        };
        assert_eq!(restored(7, u16::MAX, [0; 3]), Some(true));
        assert_eq!(restored(7, 254, [(1 << 24) - 1, 0, 0]), Some(true));
        assert_eq!(restored(7, 255, [0; 3]), None);
        assert_eq!(restored(7, u16::MAX - 1, [0; 3]), None);
        assert_eq!(restored(8, 0, [0; 3]), None);
        for words in [[1 << 24, 0, 0], [0, 1, 0], [0, 0, 1]] {
            assert_eq!(restored(7, 0, words), None);
        }
    }
}
