//! Proving that one knows a secret without sending it.

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// A value used once, so that a recorded proof is of no use later.
pub type Nonce = [u8; 16];

/// An HMAC-SHA-256 of a statement under a secret.
pub type Proof = [u8; 32];

/// What the ranks of one job know and nobody else does.
#[derive(Clone)]
pub struct Secret(Hmac<Sha256>);

impl Secret {
    /// A secret made of `bytes`, which may have any length.
    pub fn new(bytes: &[u8]) -> Self {
        Self(Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length"))
    }

    /// Another secret, which serves one purpose and reveals nothing of this one.
    pub fn derive(&self, purpose: &[&[u8]]) -> Self {
        Self::new(&self.prove(purpose))
    }

    /// Vouches for a statement. Its first part should say who speaks and to what end.
    pub fn prove(&self, statement: &[&[u8]]) -> Proof {
        self.digest(statement).finalize().into_bytes().into()
    }

    /// Checks in constant time that `proof` vouches for the statement.
    pub fn verify(&self, statement: &[&[u8]], proof: &Proof) -> bool {
        self.digest(statement).verify_slice(proof).is_ok()
    }

    fn digest(&self, statement: &[&[u8]]) -> Hmac<Sha256> {
        let mut digest = self.0.clone();
        for part in statement {
            digest.update(&(part.len() as u64).to_le_bytes());
            digest.update(part);
        }
        digest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_secret_and_its_statement() {
        let secret = Secret::new(b"ours");
        let proof = secret.prove(&[b"ab", b"c"]);
        assert!(secret.verify(&[b"ab", b"c"], &proof));
        assert!(!secret.verify(&[b"a", b"bc"], &proof));
        assert!(!Secret::new(b"theirs").verify(&[b"ab", b"c"], &proof));
    }
}
