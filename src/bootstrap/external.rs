//! `PHOTON_EXCH_EXTERNAL`: an allgather that the application supplies.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::{Exchange, Place, gather_in_c};
use crate::Rank;
use crate::error::SetupError;

/// Takes NULL, the bytes to send, room for every rank's bytes, and the count per rank.
pub type Allgather = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void, c_int) -> c_int;

/// The application's side of the exchange.
pub struct Callbacks {
    allgather: Allgather,
}

impl Callbacks {
    /// Wraps the config's `exch.allgather`.
    ///
    /// # Safety
    ///
    /// While the exchange lives, `allgather` must be callable, and must touch no more than the
    /// count it is given in the send buffer and that count times the claimed size in the other.
    pub unsafe fn new(allgather: Allgather) -> Self {
        Self { allgather }
    }
}

struct External {
    callbacks: Callbacks,
    place: Place,
}

pub(super) fn open(
    callbacks: Callbacks,
    claimed: Option<Place>,
) -> Result<Box<dyn Exchange>, SetupError> {
    let place = claimed.filter(|place| place.size > 0).ok_or_else(|| {
        SetupError::new("PHOTON_EXCH_EXTERNAL needs the config's nproc, which is 0")
    })?;
    let mut exchange = External { callbacks, place };
    exchange.check_numbering()?;
    Ok(Box::new(exchange))
}

impl External {
    /// Checks that the configs number the ranks as the callback does. Every rank gets the same
    /// result.
    fn check_numbering(&mut self) -> Result<(), SetupError> {
        let answer = |rank: Rank, size: u32| [rank, size].map(u32::to_le_bytes).concat();
        let Place { rank, size } = self.place;
        let mine = answer(rank, size);
        let all = self.allgather(&mine)?;
        let mut answers = (0..).zip(all.chunks(mine.len()));
        match answers.find(|&(rank, given)| given != answer(rank, size)) {
            None => Ok(()),
            Some((rank, _)) => Err(SetupError(format!(
                "entry {rank} from the config's exch.allgather is not that of a process whose \
                 config has address {rank} and nproc {size}"
            ))),
        }
    }
}

impl Exchange for External {
    fn place(&self) -> Place {
        self.place
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        gather_in_c(mine, self.place.size, |send, receive, count| {
            // SAFETY: the buffers have the sizes that `Callbacks::new` was promised are enough.
            match unsafe { (self.callbacks.allgather)(ptr::null_mut(), send, receive, count) } {
                0 => Ok(()),
                code => Err(SetupError(format!("the config's exch.allgather returned {code}"))),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Serves a job of one rank, then scribbles on what it was given to send.
    unsafe extern "C" fn alone(
        context: *mut c_void,
        send: *mut c_void,
        receive: *mut c_void,
        count: c_int,
    ) -> c_int {
        // SAFETY: both buffers hold at least `count` bytes.
        unsafe {
            receive.copy_from(send, count as usize);
            send.write_bytes(0xff, count as usize);
        }
        c_int::from(!context.is_null())
    }

    extern "C" fn broken(_: *mut c_void, _: *mut c_void, _: *mut c_void, _: c_int) -> c_int {
        17
    }

    fn open_as(
        allgather: Allgather,
        place: Option<(Rank, u32)>,
    ) -> Result<Box<dyn Exchange>, SetupError> {
        // SAFETY: neither callback above touches more than one rank's bytes.
        let callbacks = unsafe { Callbacks::new(allgather) };
        open(callbacks, place.map(|(rank, size)| Place { rank, size }))
    }

    #[test]
    fn the_callback_gets_null_and_its_own_copy() {
        let mine = vec![1, 2, 3];
        let all = open_as(alone, Some((0, 1))).unwrap().allgather(&mine);
        assert_eq!((all, mine), (Ok(vec![1, 2, 3]), vec![1, 2, 3]));
    }

    #[test]
    fn a_failed_callback_and_a_wrong_config_are_errors() {
        let error = |allgather, place| open_as(allgather, place).err().unwrap().0;
        assert!(error(broken, Some((0, 1))).contains("returned 17"));
        assert!(error(alone, None).contains("nproc, which is 0"));
        assert!(error(alone, Some((1, 1))).contains("entry 0"));
        assert!(error(alone, Some((0, 2))).contains("entry 1"));
    }
}
