//! Feeds any bytes to the decoders that we wrote. `make fuzz` searches for inputs, and the tests
//! below try seeded ones.
//!
//! No input may cause a panic or a hang, or change a byte outside a registration.

use crate::memory::{Extent, Key, Registry, Remote};
use crate::sys::bytes::Destination;

/// The records of a ledger, and the frames that carry them through a ring and through an adapter.
pub fn records(bytes: &[u8]) {
    crate::protocol::fuzz::records(Input(bytes));
    crate::endpoint::fuzz::records(Input(bytes));
    crate::transport::shm::fuzz::frames(Input(bytes));
    crate::transport::rdma::fuzz::frames(Input(bytes));
}

/// What arrives on a data socket.
pub fn tcp_frames(bytes: &[u8]) {
    crate::transport::tcp::fuzz::frames(Input(bytes));
}

/// What a stranger says on a control socket, to the start-up exchange and to a listener.
pub fn handshakes(bytes: &[u8]) {
    crate::transport::control::fuzz::greetings(Input(bytes));
    crate::bootstrap::fuzz::greetings(Input(bytes));
    crate::endpoint::fuzz::greetings(Input(bytes));
}

/// What a PMI-1 launcher answers.
pub fn pmi_replies(bytes: &[u8]) {
    crate::bootstrap::fuzz::pmi_replies(Input(bytes));
}

/// The `PHOTON_*` variables.
pub fn settings(bytes: &[u8]) {
    crate::settings::fuzz::variables(Input(bytes));
}

/// Makes choices from bytes, and from zeroes once those are spent. Most choices are plausible ones,
/// so that the checks behind the first are reached.
pub(crate) struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, len: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(len.min(self.0.len()));
        taken
    }

    pub fn byte(&mut self) -> u8 {
        self.take(1).first().copied().unwrap_or(0)
    }

    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[usize::from(self.byte()) % options.len()]
    }

    /// Up to 255 bytes.
    pub fn piece(&mut self) -> &'a [u8] {
        let len = self.byte();
        self.take(len.into())
    }

    /// Small, near the top, or anything.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..240 => small.into(),
            top @ ..248 => u64::MAX - u64::from(top - 240),
            _ => self.take(8).iter().fold(0, |all, &byte| all << 8 | u64::from(byte)),
        }
    }

    /// `bytes`, now and then with one changed.
    pub fn spoil(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.byte() >= 224 && !bytes.is_empty() {
            let at = usize::from(self.byte()) % bytes.len();
            bytes[at] = self.byte();
        }
        bytes
    }
}

/// A short registration between guard bytes.
#[derive(Clone, Copy)]
pub(crate) struct Victim {
    pub registry: &'static Registry,
    memory: Destination<'static>,
}

impl Victim {
    const PART: usize = 128;

    /// This thread's, registered afresh.
    pub fn new() -> Self {
        thread_local! {
            static OWN: Victim = Victim {
                registry: Box::leak(Box::new(Registry::empty())),
                memory: vec![0; 4 * Victim::PART].leak().into(),
            };
        }
        let victim = OWN.with(|victim| *victim);
        victim.registry.clear(None);
        // SAFETY: the memory is leaked, and only ever copied.
        unsafe { victim.registry.register(victim.extent()) }.unwrap();
        victim
    }

    fn extent(self) -> Extent {
        Extent::new((self.memory.as_source().address() + Self::PART) as u64, Self::PART as u64)
            .unwrap()
    }

    /// A place in or near the registration, mostly under its key.
    pub fn place(self, input: &mut Input<'_>) -> Remote {
        let key = self.registry.lookup(self.extent()).unwrap().key();
        let key = input.choose(&[key, key, key, Key::NONE, Key { id: key.id + 1, ..key }]);
        Remote { address: (self.extent().start - 16).wrapping_add(input.number()), key }
    }

    /// The start of the registration.
    pub fn part(self, len: usize) -> Destination<'static> {
        self.memory.part(Self::PART, len)
    }

    pub fn check_guards(self) {
        let bytes = self.memory.as_source().to_vec();
        let mut guards = bytes[..Self::PART].iter().chain(&bytes[2 * Self::PART..]);
        assert!(guards.all(|&byte| byte == 0), "a byte outside the registration has changed");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    fn inputs() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(prop_oneof![Just(0), 0..40_u8, any::<u8>()], 0..400)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(1500))]

        #[test]
        fn records(bytes in inputs()) {
            super::records(&bytes);
        }

        #[test]
        fn tcp_frames(bytes in inputs()) {
            super::tcp_frames(&bytes);
        }

        #[test]
        fn handshakes(bytes in inputs()) {
            super::handshakes(&bytes);
        }

        #[test]
        fn pmi_replies(bytes in inputs()) {
            super::pmi_replies(&bytes);
        }

        #[test]
        fn settings(bytes in inputs()) {
            super::settings(&bytes);
        }
    }
}
