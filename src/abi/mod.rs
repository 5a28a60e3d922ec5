//! The C interface: its types and its entry points.

pub mod types;
