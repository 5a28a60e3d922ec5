//! The PMI-1 wire protocol, which MPICH's `mpiexec` and Slurm's `pmi2` plugin speak.

mod address;
mod relay;
#[cfg(test)]
mod tests;
mod wire;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use self::address::{Address, is_offered};
use self::wire::Wire;
use super::check_place;
use crate::Rank;
use crate::bootstrap::Place;
use crate::error::{Context, SetupError};

/// The longest name of a store that any launcher gives.
const LONGEST_NAME: usize = 256;

/// Room for any of our keys: the round's name, a rank and the number of a piece.
const LONGEST_KEY: usize = 40;

/// Launchers read lines of 1024 bytes, which must hold a name, a key and a value, whatever they
/// say that a value alone may be.
const LONGEST_VALUE: usize = 640;

/// An exit is not held up for longer by a launcher that has stopped answering.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(5);

/// A PMI-1 client.
pub struct Client {
    wire: Wire,
    place: Place,
    /// The name of the job's store.
    store: String,
    /// How many bytes fit one value, as hexadecimal digits.
    piece_len: usize,
}

impl Client {
    /// Initializes PMI, and asks the launcher for its limits.
    pub fn connect(address: Address, timeout: Duration) -> Result<Self, SetupError> {
        let (mut wire, place) = match address {
            Address::Inherited { socket, place } => (Wire::new(socket, timeout), place),
            Address::Port { server, id } => {
                let socket = address::dial(&server, Instant::now() + timeout)
                    .cannot(format_args!("reach the launcher at PMI_PORT={server}"))?;
                let mut wire = Wire::new(socket, timeout);
                let place = introduce(&mut wire, id)?;
                (wire, place)
            }
        };
        wire.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let limits = wire.ask("get_maxes", "maxes")?;
        // Both limits count a C string's terminator.
        let key_room: usize = limits.get("keylen_max")?;
        let value_room: usize = limits.get("vallen_max")?;
        let piece_len = value_room.saturating_sub(1).min(LONGEST_VALUE) / 2;
        if key_room <= LONGEST_KEY || piece_len == 0 {
            return Err(limits.complain("allows too little"));
        }
        let naming = wire.ask("get_my_kvsname", "my_kvsname")?;
        let store: String = naming.get("kvsname")?;
        if !(1..=LONGEST_NAME).contains(&store.len()) {
            return Err(naming.complain("gives an unusable name"));
        }
        Ok(Self { wire, place, store, piece_len })
    }

    fn put(&mut self, key: &str, piece: &[u8]) -> Result<(), SetupError> {
        let request = format!("put kvsname={} key={key} value={}", self.store, hex::encode(piece));
        self.wire.ask(&request, "put_result").map(drop)
    }

    /// A value is stored after its length, in as many pieces as that takes.
    fn get(&mut self, name: &str, owner: Rank) -> Result<Vec<u8>, SetupError> {
        let (mut bytes, mut index) = (Vec::new(), 0);
        loop {
            let key = key(name, owner, index);
            let reply =
                self.wire.ask(&format!("get kvsname={} key={key}", self.store), "get_result")?;
            let wrong = || reply.complain(&format!("gives a wrong value for {key}"));
            let piece = hex::decode(reply.get::<String>("value")?).map_err(|_| wrong())?;
            bytes.extend(&piece);
            let whole = bytes
                .split_first_chunk()
                .filter(|(len, value)| u32::from_le_bytes(**len) as usize == value.len());
            match whole {
                Some((_, value)) => return Ok(value.to_vec()),
                None if piece.len() == self.piece_len => index += 1,
                None => return Err(wrong()),
            }
        }
    }
}

fn key(name: &str, owner: Rank, index: usize) -> String {
    format!("{name}-{owner}-{index}")
}

/// A launcher that listens on a port must first be told who is calling, and answers with its place.
fn introduce(wire: &mut Wire, id: u32) -> Result<Place, SetupError> {
    wire.ask(&format!("initack pmiid={id}"), "initack")?;
    let size = wire.expect("set")?.get("size")?;
    let rank = wire.expect("set")?.get("rank")?;
    let _debug = wire.expect("set")?;
    check_place(rank, size)
}

impl super::Store for Client {
    fn place(&self) -> Place {
        self.place
    }

    fn publish(
        &mut self,
        name: &str,
        mine: Option<&[u8]>,
        timeout: Duration,
    ) -> Result<(), SetupError> {
        self.wire.timeout = timeout;
        let stored = mine.map(|mine| [&(mine.len() as u32).to_le_bytes(), mine].concat());
        for (index, piece) in stored.unwrap_or_default().chunks(self.piece_len).enumerate() {
            self.put(&key(name, self.place.rank, index), piece)?;
        }
        self.wire.ask("barrier_in", "barrier_out").cannot("meet the other ranks").map(drop)
    }

    fn read(
        &mut self,
        name: &str,
        owners: Range<Rank>,
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, SetupError> {
        self.wire.timeout = timeout;
        owners.map(|owner| self.get(name, owner)).collect()
    }
}

impl super::Client for Client {
    fn finalize(&mut self) {
        self.wire.timeout = self.wire.timeout.min(FINALIZE_TIMEOUT);
        // It fails if `MPI_Finalize` has finalized the shared connection already.
        let _ = self.wire.ask("finalize", "finalize_ack");
    }
}
