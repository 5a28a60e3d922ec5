//! Thin safe wrappers over the operating system.

pub mod dl;
pub mod interfaces;
pub mod launch;
pub mod random;
pub mod signals;
pub mod stderr;
pub mod tcp;
