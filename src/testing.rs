//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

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
