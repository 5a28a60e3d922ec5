//! The puts and gets of a job, whose local end is a region or any other buffer.

use std::sync::Arc;

use photon::{Ids, Piece, Stride};
use pyo3::Borrowed;
use pyo3::prelude::*;

use crate::arguments::{Int, Pieces, span, triple};
use crate::buffer::{Readable, Writable};
use crate::error::invalid;
use crate::rank::Rank;
use crate::region::{HeldRegion, Region, RemoteRegion};

#[derive(Clone, Copy)]
pub enum Direction {
    Put,
    Get,
}

/// Which bytes move.
pub enum Layout {
    /// With no `size`, the rest of the local end.
    Range {
        local: usize,
        remote: u64,
        size: Option<usize>,
    },
    Listed(Vec<Piece>),
    Strided(Piece, Vec<Stride>),
}

impl Layout {
    pub fn plain(
        py: Python<'_>,
        pieces: Option<Pieces>,
        (local, remote, size): (usize, u64, Option<Int<usize>>),
    ) -> PyResult<Self> {
        match (pieces, local, remote, size.map(|it| it.0)) {
            (None, _, _, size) => Ok(Self::Range { local, remote, size }),
            (Some(Pieces(pieces)), 0, 0, None) => Ok(Self::Listed(pieces)),
            _ => Err(invalid(py, "give either pieces, or offsets and a size")),
        }
    }
}

/// Rows of (count, local, remote), the innermost dimension first.
pub struct Strides(pub Vec<Stride>);

impl FromPyObject<'_, '_> for Strides {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // One more than is allowed is enough for the library to refuse.
        let rows = object.try_iter()?.take(photon::MOST_DIMENSIONS + 1);
        let strides = rows.map(|row| {
            let [count, local, remote] = triple(&row?, "count, local, remote")?;
            let (Int(count), Int(local), Int(remote)) =
                (count.extract()?, local.extract()?, remote.extract()?);
            Ok(Stride { count, local, remote })
        });
        strides.collect::<PyResult<_>>().map(Self)
    }
}

pub fn ids(local: Option<Int<u64>>, remote: Option<Int<u64>>) -> Ids {
    Ids { local: local.map(|it| it.0), remote: remote.map(|it| it.0) }
}

/// Starts a transfer. If `local` is no region, the program has no handle by which to know when its
/// buffer is free, so this also waits for the end.
pub fn transfer(
    rank: &Arc<Rank>,
    direction: Direction,
    RemoteRegion(remote): &RemoteRegion,
    local: &Bound<'_, PyAny>,
    layout: Layout,
    ids: Ids,
) -> PyResult<()> {
    let py = local.py();
    if let Ok(region) = local.cast::<Region>() {
        let region = match direction {
            Direction::Put => region.get().open(py)?,
            Direction::Get => region.get().open_writable(py)?,
        };
        return rank.call(py, |job| post(job, direction, remote, &region, layout, ids));
    }
    let buffer = match direction {
        Direction::Put => local.extract::<Readable>()?.0,
        Direction::Get => local.extract::<Writable>()?.0,
    };
    let region = HeldRegion::register(py, rank, buffer)?;
    rank.call(py, |job| {
        post(job, direction, remote, &region, layout, ids)?;
        job.flush(remote.rank())
    })
}

fn post(
    job: &photon::Job,
    direction: Direction,
    peer: &photon::RemoteRegion,
    region: &photon::Region,
    layout: Layout,
    ids: Ids,
) -> photon::Result<()> {
    match (layout, direction) {
        (Layout::Range { local, remote, size }, _) => {
            let range = span(local, size, region.len());
            match direction {
                Direction::Put => job.put(region, range, peer, remote, ids),
                Direction::Get => job.get(region, range, peer, remote, ids),
            }
        }
        (Layout::Listed(pieces), Direction::Put) => job.put_pieces(region, peer, &pieces, ids),
        (Layout::Listed(pieces), Direction::Get) => job.get_pieces(region, peer, &pieces, ids),
        (Layout::Strided(first, strides), Direction::Put) => {
            job.put_strided(region, peer, first, &strides, ids)
        }
        (Layout::Strided(first, strides), Direction::Get) => {
            job.get_strided(region, peer, first, &strides, ids)
        }
    }
}
