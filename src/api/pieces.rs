//! A job's scattered and strided puts and gets.

use super::{Error, Ids, Job, Region, RemoteRegion, Result};
use crate::error;
use crate::rma::{Piece, PieceMap, Stride};
use crate::sys::bytes::Destination;
use crate::transport::Local;

/// Makes this end of a transfer from its bytes.
type Direction = fn(Destination<'static>) -> Local;

const PUT: Direction = |bytes| Local::Put(bytes.as_source());
const GET: Direction = Local::Get;

/// A map, and the local and the remote offset from which its own offsets count.
type Placed = (Result<PieceMap, error::Error>, [u64; 2]);

fn listed(pieces: &[Piece]) -> Placed {
    (PieceMap::listed(pieces.iter().copied()), [0; 2])
}

fn strided(first: Piece, strides: &[Stride]) -> Placed {
    (PieceMap::strided(first.size, strides.iter().copied()), [first.local, first.remote])
}

impl Job {
    /// Starts a [`put`](Self::put) of up to 1,048,576 `pieces`, as one operation.
    ///
    /// If a piece is outside its region, or the peer refuses one, none moves. Where destinations
    /// overlap, the later piece wins. Only an event or a flush shows that all have landed.
    pub fn put_pieces(
        &self,
        from: &Region,
        to: &RemoteRegion,
        pieces: &[Piece],
        ids: Ids,
    ) -> Result<()> {
        self.post_pieces(PUT, from, to, listed(pieces), ids)
    }

    /// [`put_pieces`](Self::put_pieces) for a [`get`](Self::get).
    pub fn get_pieces(
        &self,
        into: &Region,
        from: &RemoteRegion,
        pieces: &[Piece],
        ids: Ids,
    ) -> Result<()> {
        into.check_writable()?;
        self.post_pieces(GET, into, from, listed(pieces), ids)
    }

    /// [`put_pieces`](Self::put_pieces) for the `first` piece and its repetitions along `strides`, of
    /// which the innermost comes first.
    ///
    /// ```
    /// use photon::{Ids, Piece, Stride};
    ///
    /// # let job = photon::Job::init()?;
    /// let (matrix, column) = (job.allocate(9)?, job.allocate(3)?);
    /// matrix.write(0, b"abcdefghi")?;
    /// let first = Piece { local: 1, remote: 0, size: 1 };
    /// let down = Stride { count: 3, local: 3, remote: 1 };
    /// job.put_strided(&matrix, &column.descriptor(), first, &[down], Ids::NONE)?;
    /// job.flush_all()?;
    /// let mut bytes = [0; 3];
    /// column.read(0, &mut bytes)?;
    /// assert_eq!(&bytes, b"beh");
    /// # Ok::<(), photon::Error>(())
    /// ```
    pub fn put_strided(
        &self,
        from: &Region,
        to: &RemoteRegion,
        first: Piece,
        strides: &[Stride],
        ids: Ids,
    ) -> Result<()> {
        self.post_pieces(PUT, from, to, strided(first, strides), ids)
    }

    /// [`put_strided`](Self::put_strided) for a [`get`](Self::get).
    pub fn get_strided(
        &self,
        into: &Region,
        from: &RemoteRegion,
        first: Piece,
        strides: &[Stride],
        ids: Ids,
    ) -> Result<()> {
        into.check_writable()?;
        self.post_pieces(GET, into, from, strided(first, strides), ids)
    }

    fn post_pieces(
        &self,
        direction: Direction,
        ours: &Region,
        theirs: &RemoteRegion,
        (map, origins): Placed,
        ids: Ids,
    ) -> Result<()> {
        let (peer, map) = (theirs.rank(), map.map_err(Error::of_job)?);
        let origins = if map.is_empty() { [0; 2] } else { origins };
        let extents = map.extents_within(origins, [ours.len() as u64, theirs.len()]);
        let [here, there] = extents.map_err(Error::of_job)?;
        let remote = theirs.place_of(there.start, there.size() as usize)?;
        self.call_on(peer, |state| {
            // SAFETY: the bytes are posted to that peer here.
            let bytes = unsafe {
                ours.end_of_transfer(state, peer, here.start as usize..here.end as usize)
            }?;
            let local = (direction(bytes), None);
            state.job.post_pieces(peer, map, local, remote, ids.convert()).map_err(Error::of_job)
        })
    }
}
