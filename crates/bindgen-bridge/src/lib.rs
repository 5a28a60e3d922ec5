//! The part of bindgen that the build script of rdma-sys uses.

pub use current::Builder;
