//! What the unit tests share.

pub mod panics;
pub mod ranks;

use std::cell::Cell;

use proptest::test_runner::{Config, RngSeed};
use rustix::mm::{MprotectFlags, mprotect};

pub use self::panics::{Layer, panic_point};
use crate::memory::{Extent, Registry, Remote, accessible};
use crate::sys::bytes::Destination;
use crate::sys::mapping::Mapping;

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

/// Fails unless the C compiler accepts `source`. `CC` and `CFLAGS` are obeyed.
#[cfg(test)]
pub fn assert_compiles_as_c(source: &str, include_paths: &[std::path::PathBuf]) {
    use std::io::Write;
    // Outside a build script, nothing tells `cc` these.
    let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let mut build = cc::Build::new();
    build.target(&target).host(&target).opt_level(0).cargo_metadata(false).includes(include_paths);
    let mut command = build.get_compiler().to_command();
    command.args(["-fsyntax-only", "-w", "-xc", "-"]).stdin(std::process::Stdio::piped());
    let mut compiler = command.spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

thread_local! {
    static STEPS: Cell<u64> = const { Cell::new(0) };
}

/// Marks one unit of work, so that a test of growth needs no clock.
pub fn count_step() {
    STEPS.set(STEPS.get() + 1);
}

/// How many steps `work` counts.
pub fn steps_of(work: impl FnOnce()) -> u64 {
    let before = STEPS.get();
    work();
    STEPS.get() - before
}

/// Registered memory that lives for ever, as a transfer's must seem to.
#[derive(Clone, Copy)]
pub struct Arena {
    pub registry: &'static Registry,
    bytes: Destination<'static>,
}

// SAFETY: its bytes are only ever copied, as those of any registered memory are.
unsafe impl Sync for Arena {}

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

/// Pages of its own, whose protection a test may change.
pub struct Guarded(Mapping);

impl Guarded {
    /// Zeroed pages, of which nothing is remembered.
    pub fn new(len: usize) -> Self {
        let memory = Self(Mapping::private(len).unwrap());
        accessible::forget(memory.extent());
        memory
    }

    pub fn extent(&self) -> Extent {
        Extent::new(self.0.address() as u64, self.0.bytes().len() as u64).unwrap()
    }

    pub fn part(&self, offset: usize, len: usize) -> Destination<'_> {
        self.0.bytes().part(offset, len)
    }

    /// Sets what the page that starts at `offset` allows.
    pub fn protect(&self, offset: usize, rights: MprotectFlags) {
        let page = self.part(offset, rustix::param::page_size()).as_source();
        let start = std::ptr::with_exposed_provenance_mut(page.address());
        // SAFETY: the page is ours, and no reference points into it.
        unsafe { mprotect(start, page.len(), rights) }.unwrap();
    }
}

/// `len` nonzero bytes that depend on `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| random.u8(1..)).collect()
}
