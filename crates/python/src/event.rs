//! What a probe gives.

use pyo3::prelude::*;

/// The end of a put or a get that was given an id.
#[pyclass(frozen, eq, hash, get_all, module = "photon_rdma")]
#[derive(PartialEq, Eq, Hash)]
pub struct Event {
    /// The rank at the other end.
    peer: u32,
    /// The `local_id` or the `remote_id` that it was posted with.
    id: u64,
    /// Whether this rank posted it, so that its buffer is free or filled. Otherwise the peer did.
    is_local: bool,
}

impl From<photon::Event> for Event {
    fn from(event: photon::Event) -> Self {
        match event {
            photon::Event::Local { peer, id } => Self { peer, id, is_local: true },
            photon::Event::Remote { peer, id } => Self { peer, id, is_local: false },
        }
    }
}

#[pymethods]
impl Event {
    #[classattr]
    fn __match_args__() -> (&'static str, &'static str, &'static str) {
        ("peer", "id", "is_local")
    }

    fn __repr__(&self) -> String {
        let is_local = if self.is_local { "True" } else { "False" };
        format!("Event(peer={}, id={}, is_local={is_local})", self.peer, self.id)
    }
}
