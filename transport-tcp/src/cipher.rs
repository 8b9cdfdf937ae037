//! AES-256-GCM for one direction of a link.

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Prk},
};

use crate::frame::HEADER;

pub(crate) const TAG: usize = 16;
/// At most 2^34 bytes under one key. TLS 1.3 allows 2^38.5 (RFC 8446, section 5.5).
pub(crate) const PACKETS_PER_KEY: u64 = 1 << 18;

pub(crate) struct Cipher {
    key: LessSafeKey,
    /// What the later keys come from. It does not reveal the earlier ones.
    secret: Prk,
    /// The next nonce. It is never sent, so a packet opens only in its own place in the stream.
    packets: u64,
    packets_per_key: u64,
}

impl Cipher {
    pub(crate) fn new(secret: &[u8; 32], packets_per_key: u64) -> Self {
        let (key, secret) = ratchet(&Prk::new_less_safe(HKDF_SHA256, secret));
        Self { key, secret, packets: 0, packets_per_key }
    }

    /// Encrypts a packet that is followed by room for its tag.
    pub(crate) fn seal(&mut self, header: [u8; HEADER], body: &mut [u8]) {
        let (packet, room) = body.split_at_mut(body.len() - TAG);
        let nonce = self.next_nonce();
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::from(header), packet);
        room.copy_from_slice(tag.expect("a packet is far below GCM's limit").as_ref());
    }

    /// Decrypts a packet that is followed by its tag, if it is the one that the peer sealed next.
    pub(crate) fn open<'a>(
        &mut self,
        header: [u8; HEADER],
        body: &'a mut [u8],
    ) -> Option<&'a [u8]> {
        let nonce = self.next_nonce();
        Some(self.key.open_in_place(nonce, Aad::from(header), body).ok()?)
    }

    fn next_nonce(&mut self) -> Nonce {
        if self.packets > 0 && self.packets.is_multiple_of(self.packets_per_key) {
            (self.key, self.secret) = ratchet(&self.secret);
        }
        let mut nonce = [0; NONCE_LEN];
        nonce[..size_of::<u64>()].copy_from_slice(&self.packets.to_le_bytes());
        self.packets += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

/// The key of `secret`, and the next secret.
fn ratchet(secret: &Prk) -> (LessSafeKey, Prk) {
    let key = secret.expand(&[b"verbline tcp key"], &AES_256_GCM).map(UnboundKey::from);
    let next = secret.expand(&[b"verbline tcp next"], HKDF_SHA256).map(Prk::from);
    key.ok().map(LessSafeKey::new).zip(next.ok()).expect("HKDF can give 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: [u8; 32] = [7; 32];

    #[test]
    fn both_ends_change_keys_at_the_same_packets() {
        let [mut sealer, mut opener] = [3, 3].map(|limit| Cipher::new(&SECRET, limit));
        // These change keys later: one never, and one at every second change.
        let mut laggards = [u64::MAX, 6].map(|limit| Cipher::new(&SECRET, limit));
        let mut seen = Vec::new();
        for number in 0..10 {
            let mut body = [1; 8 + TAG];
            sealer.seal([0; HEADER], &mut body);
            assert!(!seen.contains(&body), "a nonce was used twice");
            seen.push(body);
            for laggard in &mut laggards {
                assert_eq!(laggard.open([0; HEADER], &mut body.clone()).is_some(), number < 3);
            }
            assert_eq!(opener.open([0; HEADER], &mut body), Some(&[1; 8][..]));
        }
    }

    #[test]
    fn the_length_is_authenticated() {
        let mut body = [1; 8 + TAG];
        Cipher::new(&SECRET, 3).seal([8, 0, 0, 0], &mut body);
        assert!(Cipher::new(&SECRET, 3).open([9, 0, 0, 0], &mut body).is_none());
    }
}
