//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

use crate::memory::{Extent, Registry, Remote};
use crate::sys::bytes::Destination;

/// Property tests that try the same `cases` inputs in every run. `PROPTEST_RNG_SEED` and
/// `PROPTEST_CASES` choose others.
pub fn seeded(cases: u32) -> Config {
    let chosen = |name| std::env::var_os(name).is_some();
    let given = Config::default();
    Config {
        cases: if chosen("PROPTEST_CASES") { given.cases } else { cases },
        rng_seed: if chosen("PROPTEST_RNG_SEED") { given.rng_seed } else { RngSeed::Fixed(1) },
        failure_persistence: None,
        ..given
    }
}

/// Registered memory that lives for ever, as a transfer's must seem to.
#[derive(Clone, Copy)]
pub struct Arena {
    pub registry: &'static Registry,
    bytes: Destination<'static>,
}

impl Arena {
    /// Zeroed memory, with a registry of its own.
    pub fn new(len: usize) -> Self {
        let registry = Box::leak(Box::new(Registry::empty()));
        let arena = Self { registry, bytes: vec![0; len].leak().into() };
        arena.reset();
        arena
    }

    /// Zeroes the memory, and registers it afresh.
    pub fn reset(self) {
        self.registry.clear(None);
        self.write(0, &vec![0; self.bytes.len()]);
        // SAFETY: the memory is leaked, and only ever copied.
        unsafe { self.registry.register(self.extent()) }.unwrap();
    }

    pub fn extent(self) -> Extent {
        Extent::new(self.bytes.as_source().address() as u64, self.bytes.len() as u64).unwrap()
    }

    pub fn part(self, offset: usize, len: usize) -> Destination<'static> {
        self.bytes.part(offset, len)
    }

    pub fn remote(self, offset: usize) -> Remote {
        let key = self.registry.lookup(self.extent()).unwrap().key();
        Remote { address: self.extent().start + offset as u64, key }
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        self.part(offset, bytes.len()).copy_from(bytes.into());
    }

    pub fn read(self, offset: usize, len: usize) -> Vec<u8> {
        self.part(offset, len).as_source().to_vec()
    }
}

/// `len` nonzero bytes that depend on `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| random.u8(1..)).collect()
}
