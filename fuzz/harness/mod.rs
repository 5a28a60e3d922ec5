//! Feeds any bytes to the decoders that we wrote. `make fuzz` searches for inputs, and the tests
//! below try seeded ones.
//!
//! No input may cause a panic or a hang, or change a byte that the peer was not allowed to. This is
//! compiled as a module of the library, for tests and fuzzers only, because it uses private items.

mod endpoint;
mod frames;
mod input;
mod job;
mod text;

pub use self::endpoint::{endpoint_stream, handshakes};
pub use self::job::{job_frames, shm_ring};
pub use self::text::{pmi_replies, settings};

#[cfg(test)]
mod tests {
    fn try_seeded(cases: u32, target: fn(&[u8])) {
        for seed in 0..crate::testing::seeded(cases).cases {
            let mut random = fastrand::Rng::with_seed(seed.into());
            let (len, bounds) = (random.usize(..600), [0, 40, 255, 255]);
            let mut byte = || {
                let bound = random.choice(bounds).unwrap();
                random.u8(..=bound)
            };
            let bytes = Vec::from_iter((0..len).map(|_| byte()));
            assert!(std::panic::catch_unwind(|| target(&bytes)).is_ok(), "the seed was {seed}");
        }
    }

    #[test]
    fn job_frames() {
        try_seeded(200, super::job_frames);
    }

    #[test]
    fn shm_ring() {
        try_seeded(100, super::shm_ring);
    }

    #[test]
    fn endpoint_stream() {
        try_seeded(200, super::endpoint_stream);
    }

    #[test]
    fn handshakes() {
        try_seeded(200, super::handshakes);
    }

    #[test]
    fn pmi_replies() {
        try_seeded(500, super::pmi_replies);
    }

    #[test]
    fn settings() {
        try_seeded(200, super::settings);
    }
}
