//! Frames that are nearly right, and the memory that they aim at.

use super::input::Input;
use crate::memory::Remote;
use crate::sys::bytes::Destination;
use crate::transport::Header;

/// The length of each part of a [`Victim`].
pub const PART: usize = 256;

const GUARD: u8 = 0xa5;

/// Memory in parts. A peer may change the two that are named here, and none of those around them.
#[derive(Clone, Copy)]
pub struct Victim(Destination<'static>);

impl Victim {
    /// This thread's, filled afresh.
    pub fn new() -> Self {
        thread_local! {
            static OWN: Victim = Victim(vec![0; 5 * PART].leak().into());
        }
        let victim = OWN.with(|victim| *victim);
        victim.0.copy_from([GUARD; 5 * PART][..].into());
        victim
    }

    /// What the peer may write.
    pub fn writable(self) -> Destination<'static> {
        self.0.part(PART, PART)
    }

    /// Where our own gets go.
    pub fn output(self) -> Destination<'static> {
        self.0.part(3 * PART, PART)
    }

    /// A part that must not change.
    pub fn guard(self) -> Destination<'static> {
        self.0.part(2 * PART, PART)
    }

    pub fn check_guards(self) {
        let bytes = self.0.as_source().to_vec();
        let mut guards = bytes.chunks(PART).step_by(2).flatten();
        assert!(guards.all(|&byte| byte == GUARD), "the peer has changed a byte that it may not");
    }
}

/// A frame that mostly makes sense, and aims in or near one of the `places`.
pub fn frame(input: &mut Input<'_>, places: &[Remote]) -> (Header, Vec<u8>) {
    const PUT: u16 = 0;
    const MESSAGE: u16 = 1;
    const GET: u16 = 2;
    const ATOMIC: u16 = 3;
    const AWAITED: u16 = 1 << 4;
    const WITH_MESSAGE: u16 = 1 << 5;
    const FETCH: u16 = 1 << 6;
    let usual = [PUT, PUT | AWAITED, PUT | WITH_MESSAGE, MESSAGE, MESSAGE, GET, ATOMIC | FETCH];
    let low = if input.byte() < 208 { input.choose(&usual) } else { input.byte().into() };
    let code = if input.byte() < 224 { input.byte() % 16 } else { input.byte() };
    let body = match input.byte() {
        ..160 => (0..input.byte() % 5).flat_map(|_| input.number().to_le_bytes()).collect(),
        160..248 => input.piece().to_vec(),
        _ => vec![input.byte(); usize::from(input.byte()) << 8],
    };
    let place = input.choose(places);
    let first = if input.byte() < 64 { body.len() as u64 } else { input.number() };
    let words = match (low & 7, input.byte()) {
        (_, 240..) => [first, input.number(), input.number()],
        (MESSAGE, _) => [first, body.len() as u64, 0],
        _ => [first, place.address.wrapping_add(input.number()), place.key.fingerprint()],
    };
    let (tag, acknowledged) = (low | u16::from(code) << 8, input.number() as u16);
    (Header { tag, acknowledged, words }, body)
}
