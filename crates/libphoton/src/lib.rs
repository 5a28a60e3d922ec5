//! `libphoton.so` and `libphoton.a`. Their entry points are in the `photon` crate's `abi` module.

use photon::internals::Heap;

#[global_allocator]
static HEAP: Heap = Heap;
