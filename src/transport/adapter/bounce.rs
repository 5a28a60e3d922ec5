//! A pinned buffer that an endpoint's shorter transfers are copied through, because pinning the
//! caller's own for one transfer would cost more than the copy.

use super::buffers::Buffers;
use crate::error::Refusal;
use crate::memory::Pinner;
use crate::sys::bytes::Destination;
use crate::transport::Local;

const SMALLEST: usize = 4 << 10;
const LARGEST: usize = 256 << 10;

/// It serves one transfer at a time, and grows to suit them.
#[derive(Default)]
pub struct Bounce {
    buffer: Option<Buffers>,
    /// The caller's end of the transfer that is using it, and how many transfers end before that.
    user: Option<(Local, usize)>,
}

impl Bounce {
    /// What takes the place of `local`, and its key, if it can serve a transfer that has so many
    /// `ahead` of it.
    ///
    /// # Safety
    /// The adapter must have stopped using that before it is reported as [ended](Self::note_end), and
    /// before this is dropped.
    pub unsafe fn substitute(
        &mut self,
        local: Local,
        ahead: usize,
        pinner: &dyn Pinner,
    ) -> Result<Option<(Local, u64)>, Refusal> {
        let len = local.bytes().len();
        if len > LARGEST || self.user.is_some() {
            return Ok(None);
        }
        local.check_pages()?;
        if self.buffer.as_ref().is_none_or(|buffer| buffer.get(0).len() < len) {
            self.buffer = None;
            self.buffer = Buffers::new(1, len.next_power_of_two().max(SMALLEST), pinner).ok();
        }
        let Some(buffer) = &self.buffer else { return Ok(None) };
        // SAFETY: the caller's condition.
        let bytes = unsafe { buffer.lend(0) }.part(0, len);
        self.user = Some((local, ahead));
        let substitute = match local {
            Local::Put(source) => {
                bytes.copy_from(source);
                Local::Put(bytes.as_source())
            }
            Local::Get(_) => Local::Get(bytes),
        };
        Ok(Some((substitute, buffer.key())))
    }

    /// Where it has yet to copy a get to.
    pub fn destination(&self) -> Option<Destination<'static>> {
        if let Some((Local::Get(into), _)) = self.user { Some(into) } else { None }
    }

    /// The oldest transfer has ended.
    #[inline]
    pub fn note_end(&mut self) {
        match (self.user.take(), &self.buffer) {
            (Some((Local::Get(into), 0)), Some(buffer)) => {
                into.copy_from(buffer.get(0).as_source().part(0, into.len()))
            }
            (Some((local, ahead @ 1..)), _) => self.user = Some((local, ahead - 1)),
            _ => {}
        }
    }
}
